"""Four aggregations of TPC-H lineitem under memory limits, beside DuckDB and DataFusion.

A peer runs in a fresh process for each figure, and its result is consumed inside the engine, so
that none of its time is spent in Python.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .benchmark import AMPLE, MIB, Benchmark, limit_label, list_option
from .chart import draw
from .environment import WORK
from .markdown import print_table
from .measurement import Digest, Effort, Measurement, SavedPeers, check_agreement, in_fresh_process

if TYPE_CHECKING:
    import pyarrow as pa

LIMITS = [MIB, 4 * MIB, 16 * MIB, AMPLE]
LINEITEM = WORK / "lineitem.arrow"
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Case:
    keys: list[str]
    aggregate: str
    # What an outer query computes to consume the aggregate, which is named v.
    consume: str = "sum(v)"


CASES = {
    "orders": Case(["l_orderkey"], "sum(l_quantity)"),
    "partsupp": Case(["l_partkey", "l_suppkey"], "sum(l_quantity)"),
    "comments": Case(["l_comment"], "count(*)"),
    "lists": Case(["l_suppkey"], "string_agg(l_comment, ',')", "sum(bit_length(v))"),
}

# Measurements by case, engine and limit.
Results = dict[tuple[str, str, int], Measurement]
# One configuration of a peer: a function that runs a query.
Session = Callable[[str], "pa.Table"]


def generate_lineitem() -> None:
    """Writes the columns as an Arrow file, with the types that the benchmark gives them."""
    import pyarrow as pa
    import pyarrow.parquet

    if LINEITEM.exists():
        return
    numbers = ["l_orderkey", "l_partkey", "l_suppkey", "l_quantity"]
    schema = pa.schema([(name, pa.int64()) for name in numbers] + [("l_comment", pa.string())])
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = ["parquet", "--scale-factor=1", "--tables=lineitem", f"--output-dir={scratch}"]
        subprocess.run([generator, *options], check=True)
        table = pyarrow.parquet.read_table(f"{scratch}/lineitem.parquet", columns=schema.names)
        with pa.ipc.new_file(f"{scratch}/lineitem.arrow", schema) as file:
            file.write_table(table.cast(schema).combine_chunks(), max_chunksize=8192)
        Path(scratch, "lineitem.arrow").rename(LINEITEM)


def digest_of(case: str, rows: pa.Table) -> Digest:
    """The number of rows in a result, and a hash of them."""
    import duckdb

    # SQL leaves the order within a list open, so that is ignored too.
    value = "list_sort(string_split(v, ','))" if case == "lists" else "v::BIGINT"
    with duckdb.connect() as db:
        db.register("result", rows)
        query = f"SELECT count(*), sum(hash({', '.join(CASES[case].keys)}, {value})) FROM result"
        return Digest(list(db.sql(query).fetchall()[0]))


def duckdb_sessions(table: pa.Table, limit: int, spill_dir: str) -> Iterator[Session]:
    import duckdb

    config = {"threads": 1, "memory_limit": f"{limit}B", "temp_directory": spill_dir}
    db = duckdb.connect(config={**config, "preserve_insertion_order": False})
    db.register("lineitem", table)
    yield lambda query: db.sql(query).to_arrow_table()
    # Its own tables count towards its limit, so it can have one only when memory is ample.
    if limit == AMPLE:
        db.execute("CREATE TABLE native AS FROM lineitem")
        yield lambda query: db.sql(query.replace("lineitem", "native")).to_arrow_table()


def datafusion_sessions(table: pa.Table, limit: int, spill_dir: str) -> Iterator[Session]:
    from datafusion import RuntimeEnvBuilder, SessionConfig, SessionContext

    def session(runtime: RuntimeEnvBuilder) -> Session:
        config = SessionConfig().with_target_partitions(1)
        context = SessionContext(config, runtime.with_disk_manager_specified(spill_dir))
        context.register_record_batches("lineitem", [table.to_batches()])
        return lambda query: context.sql(query).to_arrow_table()

    # Each of its two pools finishes some cases that the other does not.
    yield session(RuntimeEnvBuilder().with_fair_spill_pool(limit))
    yield session(RuntimeEnvBuilder().with_greedy_memory_pool(limit))


PEERS = {"DuckDB": duckdb_sessions, "DataFusion": datafusion_sessions}


def run_peer(peer: str, case: str, limit: int, effort: Effort, spill_dir: str) -> Measurement:
    """Returns the best time of any of the peer's sessions."""
    import pyarrow as pa

    table = pa.ipc.open_file(pa.OSFile(str(LINEITEM))).read_all()
    keys = ", ".join(CASES[case].keys)
    query = f"SELECT {keys}, {CASES[case].aggregate} AS v FROM lineitem GROUP BY {keys}"
    consumed = f"SELECT count(*), {CASES[case].consume} FROM ({query})"
    times, digest = [], None
    for execute in PEERS[peer](table, limit, spill_dir):
        try:
            times.append(effort.best_time(partial(execute, consumed)))
            digest = digest or digest_of(case, execute(query))
        except Exception as error:
            if limit == AMPLE:
                raise
            why = str(error).splitlines()[0][:160]
            print(f"{peer}, {case}, {limit_label(limit)}: {why}", file=sys.stderr)
    return Measurement(min(times), digest) if times else Measurement(failure="fails")


def measure_peer(peer: str, case: str, limit: int, effort: Effort) -> Measurement:
    with tempfile.TemporaryDirectory() as spill_dir:
        job = partial(run_peer, peer, case, limit, effort, spill_dir)
        try:
            return in_fresh_process(job, TIMEOUT_SECONDS)
        except TimeoutError:
            return Measurement(failure="times out")


def measure_memctx(benchmark: Benchmark, case: str, limits: list[int], runs: int) -> Results:
    """Returns the results of memctx at each limit, and of the hashbrown map."""
    import pyarrow.csv

    results: Results = {}
    names = pyarrow.csv.ReadOptions(column_names=[*CASES[case].keys, "v"])
    with tempfile.TemporaryDirectory(dir=WORK) as dump:
        options = [list_option("limits", limits), f"--runs={runs}", f"--dump={dump}"]
        for line in benchmark.run("tpch", case, *options):
            seconds = float(line["seconds"])
            if line["engine"] == "hashbrown":
                results[case, "hashbrown", AMPLE] = Measurement(seconds)
            else:
                limit = int(line["limit"])
                answer = pyarrow.csv.read_csv(f"{dump}/{case}-{limit}.csv", names)
                results[case, "memctx", limit] = Measurement(seconds, digest_of(case, answer))
    return results


def print_results(results: Results, cases: list[str], limits: list[int]) -> None:
    engines = ["memctx", *PEERS, "hashbrown"]
    rows = []
    for case in cases:
        for limit in limits:
            row = {engine: results.get((case, engine, limit), Measurement()) for engine in engines}
            peers = [seconds for peer in PEERS if (seconds := row[peer].seconds)]
            ours = row["memctx"].seconds
            ratio = f"{ours / min(peers):.2f}" if ours and peers else ""
            rows.append([case, limit_label(limit), *(m.cell() for m in row.values()), ratio])
    header = ["Case", "Limit", *engines, "memctx / faster peer"]
    print_table("TPC-H lineitem, in seconds", header, rows, text_columns=2)

    unchecked = [
        key for key, m in results.items() if key[1] in PEERS and m.seconds and not m.digest
    ]
    caveat = f" No answer could be fetched for {unchecked}." if unchecked else ""
    print(f"All answers agree.{caveat}\n")


def draw_results(results: Results, cases: list[str], limits: list[int], path: Path) -> None:
    panels = {
        f"{case}: {CASES[case].aggregate} by {', '.join(CASES[case].keys)}": {
            engine: [results[case, engine, limit].seconds for limit in limits]
            for engine in ["memctx", *PEERS]
        }
        for case in cases
    }
    draw(panels, [limit_label(limit) for limit in limits], path)


def run(
    benchmark: Benchmark,
    cases: list[str],
    limits: list[int],
    effort: Effort,
    saved: SavedPeers,
    chart: Path | None,
) -> None:
    results: Results = {}
    for case in cases:
        print(f"running {case}", file=sys.stderr)
        of_case = measure_memctx(benchmark, case, limits, effort.runs)
        for limit in limits:
            for peer in PEERS:
                key = ("tpch", case, limit, peer)
                if key not in saved:
                    saved[key] = measure_peer(peer, case, limit, effort)
                of_case[case, peer, limit] = saved[key]
        check_agreement(case, {str(key): m.digest for key, m in of_case.items() if m.digest})
        results |= of_case
    print_results(results, cases, limits)
    if chart:
        draw_results(results, cases, limits, chart)
