#!/usr/bin/env python3
"""Times memctx, DuckDB and DataFusion on four aggregations of TPC-H lineitem under memory limits.

Checks that all the answers agree, prints a table and draws docs/aggregation.svg. The peers are
installed from PyPI into target/compare-aggregation/venv on the first run.

Every engine has one thread and its input already in memory. A peer runs in a fresh process for each
figure, and its result is consumed inside the engine, so that none of its time is spent in Python.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "target" / "compare-aggregation"
PACKAGES = ["duckdb==2.0.1", "datafusion==55.0.0", "pyarrow", "tpchgen-cli==4.0.0", "matplotlib"]
MIB = 1 << 20
AMPLE = 4096 * MIB
PEERS = ["DuckDB", "DataFusion"]
TIMEOUT_SECONDS = 120
# A peer is not run again once it has had this long.
REPEAT_SECONDS = 1.5

# For each case: the keys, the aggregate, and what an outer query computes to consume it.
CASES = {
    "orders": (["l_orderkey"], "sum(l_quantity)", "sum(v)"),
    "partsupp": (["l_partkey", "l_suppkey"], "sum(l_quantity)", "sum(v)"),
    "comments": (["l_comment"], "count(*)", "sum(v)"),
    "lists": (["l_suppkey"], "string_agg(l_comment, ',')", "sum(bit_length(v))"),
}


def enter_venv():
    """Runs this script again under the interpreter that has the peers."""
    home = WORK / "venv"
    if Path(sys.prefix).resolve() == home.resolve():
        return
    python, stamp = home / "bin" / "python", home / "packages.txt"
    if not stamp.exists() or stamp.read_text().split() != PACKAGES:
        venv.create(home, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        stamp.write_text("\n".join(PACKAGES))
    os.execv(python, [python, __file__, *sys.argv[1:]])


def generate_lineitem():
    """Writes the columns as an Arrow file, with the types that benches/aggregate.rs gives them."""
    import pyarrow as pa
    import pyarrow.parquet

    path = WORK / "lineitem.arrow"
    if path.exists():
        return path
    numbers = ["l_orderkey", "l_partkey", "l_suppkey", "l_quantity"]
    schema = pa.schema([(name, pa.int64()) for name in numbers] + [("l_comment", pa.string())])
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        generator = Path(sys.executable).with_name("tpchgen-cli")
        options = ["parquet", "--scale-factor=1", "--tables=lineitem", f"--output-dir={scratch}"]
        subprocess.run([generator, *options], check=True)
        table = pyarrow.parquet.read_table(f"{scratch}/lineitem.parquet", columns=schema.names)
        with pa.ipc.new_file(f"{scratch}/lineitem.arrow", schema) as file:
            file.write_table(table.cast(schema).combine_chunks(), max_chunksize=8192)
        os.rename(f"{scratch}/lineitem.arrow", path)
    return path


def digest(case, rows):
    """The number of rows in a result, and a hash of them that ignores their order."""
    import duckdb

    keys = CASES[case][0]
    # SQL leaves the order within a list open, so that is ignored too.
    value = "list_sort(string_split(v, ','))" if case == "lists" else "v::BIGINT"
    with duckdb.connect() as db:
        db.register("result", rows)
        query = f"SELECT count(*), sum(hash({', '.join(keys)}, {value})) FROM result"
        return list(db.sql(query).fetchall()[0])


def duckdb_sessions(table, limit, spill_dir):
    import duckdb

    config = {"threads": 1, "memory_limit": f"{limit}B", "temp_directory": spill_dir}
    db = duckdb.connect(config={**config, "preserve_insertion_order": False})
    db.register("lineitem", table)
    yield lambda query: db.sql(query).to_arrow_table()
    # Its own tables count towards its limit, so it can have one only when memory is ample.
    if limit == AMPLE:
        db.execute("CREATE TABLE native AS FROM lineitem")
        yield lambda query: db.sql(query.replace("lineitem", "native")).to_arrow_table()


def datafusion_sessions(table, limit, spill_dir):
    from datafusion import RuntimeEnvBuilder, SessionConfig, SessionContext

    # Each of its two pools finishes some cases that the other does not.
    pools = [RuntimeEnvBuilder.with_fair_spill_pool, RuntimeEnvBuilder.with_greedy_memory_pool]
    for with_pool in pools:
        runtime = with_pool(RuntimeEnvBuilder().with_disk_manager_specified(spill_dir), limit)
        context = SessionContext(SessionConfig().with_target_partitions(1), runtime)
        context.register_record_batches("lineitem", [table.to_batches()])
        yield lambda query: context.sql(query).to_arrow_table()


def best_time(execute, query, runs):
    times = []
    while len(times) < runs and sum(times) < REPEAT_SECONDS:
        start = time.perf_counter()
        execute(query)
        times.append(time.perf_counter() - start)
    return min(times)


def run_peer(peer, case, limit, runs):
    """Runs in a process of its own, and prints the best time of any session, and the digest."""
    import pyarrow as pa

    table = pa.ipc.open_file(pa.OSFile(str(generate_lineitem()))).read_all()
    keys, aggregate, consume = CASES[case]
    query = f"SELECT {', '.join(keys)}, {aggregate} AS v FROM lineitem GROUP BY {', '.join(keys)}"
    sessions = {"DuckDB": duckdb_sessions, "DataFusion": datafusion_sessions}[peer]
    result = {}
    with tempfile.TemporaryDirectory() as spill_dir:
        for execute in sessions(table, limit, spill_dir):
            try:
                seconds = best_time(execute, f"SELECT count(*), {consume} FROM ({query})", runs)
                result["seconds"] = min(seconds, result.get("seconds", seconds))
                if "digest" not in result:
                    result["digest"] = digest(case, execute(query))
            except Exception as error:
                if limit == AMPLE:
                    raise
                why = str(error).splitlines()[0][:160]
                print(f"{peer}, {case}, {label(limit)}: {why}", file=sys.stderr)
    print(json.dumps(result or {"failure": "fails"}))


def measure_peer(peer, case, limit, runs):
    command = [sys.executable, __file__, f"--runs={runs}", "--peer", peer, case, str(limit)]
    try:
        output = subprocess.check_output(command, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return {"failure": "times out"}
    return json.loads(output)


def build_benchmark():
    command = ["cargo", "bench", "--bench=aggregate", "--no-run", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(message["executable"] for message in messages if message.get("executable"))


def measure_memctx(benchmark, case, limits, runs):
    """Returns the results of memctx at each limit, and of the hashbrown map."""
    import pyarrow.csv

    results = {}
    with tempfile.TemporaryDirectory(dir=WORK) as dump:
        options = [f"--limits={','.join(map(str, limits))}", f"--runs={runs}", f"--dump={dump}"]
        lines = subprocess.check_output([benchmark, "--bench", case, *options], text=True)
        for row in csv.DictReader(lines.splitlines(), delimiter="\t"):
            result = {"seconds": float(row["seconds"])}
            limit = AMPLE if row["engine"] == "hashbrown" else int(row["limit"])
            if row["engine"] == "memctx":
                names = pyarrow.csv.ReadOptions(column_names=[*CASES[case][0], "v"])
                result["digest"] = digest(case, pyarrow.csv.read_csv(f"{dump}/{case}-{limit}.csv", names))
            results[case, row["engine"], limit] = result
    return results


def label(limit):
    return "ample" if limit == AMPLE else f"{limit // MIB} MiB"


def print_table(results, cases, limits):
    engines = ["memctx", *PEERS, "hashbrown"]
    print(f"| Case | Limit | {' | '.join(engines)} | memctx / faster peer |")
    print("|---|---|" + "--:|" * (len(engines) + 1))
    for case in cases:
        for limit in limits:
            row = [results.get((case, engine, limit), {"failure": ""}) for engine in engines]
            cells = [f"{r['seconds']:.3f}" if "seconds" in r else r["failure"] for r in row]
            peers = [r["seconds"] for r in row[1 : 1 + len(PEERS)] if "seconds" in r]
            ratio = f"{row[0]['seconds'] / min(peers):.2f}" if peers else ""
            print(f"| {case} | {label(limit)} | {' | '.join(cells)} | {ratio} |")


def draw(results, cases, limits, path):
    import matplotlib

    matplotlib.use("svg")
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "memctx", "font.size": 9})
    plt.rcParams["font.sans-serif"] = ["DejaVu Sans", "Helvetica", "Arial"]
    styles = {"memctx": ("#0072b2", "o"), "DuckDB": ("#e69f00", "s"), "DataFusion": ("#cc79a7", "^")}
    times = [result["seconds"] for result in results.values() if "seconds" in result]
    figure, panels = plt.subplots(2, 2, figsize=(9, 6.4), sharey=True, layout="constrained")
    for panel, case in zip(panels.flat, cases):
        for nth, (engine, (colour, marker)) in enumerate(styles.items()):
            seconds = [results[case, engine, limit].get("seconds") for limit in limits]
            panel.plot([s or float("nan") for s in seconds], color=colour, marker=marker, label=engine)
            failed = [x + (nth - 1.5) / 5 for x, s in enumerate(seconds) if s is None]
            panel.plot(failed, [2 * max(times)] * len(failed), "x", color=colour, markeredgewidth=2)
        panel.plot([], "x", color="grey", markeredgewidth=2, label="does not finish")
        keys, aggregate, _ = CASES[case]
        panel.set_title(f"{case}: {aggregate} by {', '.join(keys)}", fontsize=9)
        panel.set(yscale="log", ylim=(min(times) / 2, 3 * max(times)), xlim=(-0.4, len(limits) - 0.6))
        panel.set_xticks(range(len(limits)), map(label, limits))
        panel.yaxis.set_major_formatter("{x:g}")
        panel.grid(axis="y", color="#dddddd")
    figure.supxlabel("memory limit", fontsize=9)
    figure.supylabel("seconds (lower is better)", fontsize=9)
    figure.legend(*panels.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--limits", nargs="+", type=int, default=[1, 4, 16, AMPLE // MIB], metavar="MIB")
    parser.add_argument("--runs", type=int, default=5, help="each figure is the best of so many")
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "aggregation.svg")
    parser.add_argument("--prepare", action="store_true", help="install, generate and build, then stop")
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    enter_venv()
    if args.peer:
        return run_peer(args.peer[0], args.peer[1], int(args.peer[2]), args.runs)

    generate_lineitem()
    benchmark = build_benchmark()
    if args.prepare:
        return
    limits = [mebibytes * MIB for mebibytes in args.limits]
    results = {}
    for case in args.cases:
        print(f"running {case}", file=sys.stderr)
        results |= measure_memctx(benchmark, case, limits, args.runs)
        results |= {(case, p, limit): measure_peer(p, case, limit, args.runs) for limit in limits for p in PEERS}
        digests = {key: tuple(r["digest"]) for key, r in results.items() if key[0] == case and "digest" in r}
        if len(set(digests.values())) != 1:
            sys.exit(f"the answers differ: {digests}")
    print_table(results, args.cases, limits)
    unchecked = [k for k, r in results.items() if k[1] in PEERS and r.keys() == {"seconds"}]
    print("\nAll answers agree." + (f" No answer could be fetched for {unchecked}." if unchecked else ""))
    draw(results, args.cases, limits, args.chart)


if __name__ == "__main__":
    main()
