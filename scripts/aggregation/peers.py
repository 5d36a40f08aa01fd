"""Runs db-benchmark's cases in each peer, on one thread, from the peer's best in-memory form.

For each peer, a function loads the table, which is not timed, and yields the ways in which the peer
can run each case. The fastest way counts. No engine is told that its input is sorted.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .dump import digest_of, read_table
from .measurement import Effort, Measurement, timed
from .queries import CASES, Case

if TYPE_CHECKING:
    import pyarrow as pa

# Functions that each compute the whole result of one case. The first must return it, as an Arrow
# table or a Polars frame. That run also warms the engine up, so the likely winner goes last.
Ways = Sequence[Callable[[], object]]


def clickhouse_ways(table: pa.Table, cases: list[Case]) -> Iterator[Ways]:
    import chdb.session

    def declaration(column: pa.Field) -> str:
        kind = {"string": "String", "int32": "Int32", "double": "Float64"}[str(column.type)]
        return f"{column.name} {f'Nullable({kind})' if column.nullable else kind}"

    settings = [
        "max_threads = 1",
        # By default an aggregation is compiled only after it has run three times.
        "min_count_to_compile_aggregate_expression = 0",
        "max_bytes_ratio_before_external_group_by = 0",
        "output_format_arrow_compression_method = 'none'",
    ]
    with chdb.session.Session() as session:
        session.query(f"SET {', '.join(settings)}")
        session.query(f"CREATE TABLE x ({', '.join(map(declaration, table.schema))}) ENGINE Memory")
        # Keeps the blocks at the size that queries work in, instead of merging them.
        unmerged = "min_insert_block_size_rows = 0, min_insert_block_size_bytes = 0"
        session.query(f"INSERT INTO x SETTINGS {unmerged} SELECT * FROM Python(table)")
        for case in cases:
            # The format Null computes every column of the result, and discards it.
            yield [partial(session.query, case.sql("x"), form) for form in ("ArrowTable", "Null")]


def duckdb_ways(table: pa.Table, cases: list[Case]) -> Iterator[Ways]:
    import duckdb

    with duckdb.connect(config={"threads": 1, "preserve_insertion_order": False}) as db:
        db.register("arrow_table", table)
        db.execute("CREATE TABLE x AS FROM arrow_table")

        def fetch(query: str) -> pa.Table:
            return db.sql(query).to_arrow_table()

        for case in cases:
            # Needs every column of the result, at less cost than a conversion to Arrow.
            consumed = f"SELECT count(*), any_value(COLUMNS(*)) FROM ({case.sql('x')})"
            yield [partial(fetch, case.sql("x")), partial(fetch, consumed)]


def datafusion_ways(table: pa.Table, cases: list[Case]) -> Iterator[Ways]:
    import pyarrow as pa
    from datafusion import SessionConfig, SessionContext

    context = SessionContext(SessionConfig().with_target_partitions(1))
    as_views = [f.with_type(pa.string_view()) if f.type == pa.string() else f for f in table.schema]
    for name, form in (("offsets", table), ("views", table.cast(pa.schema(as_views)))):
        context.register_record_batches(name, [form.to_batches(max_chunksize=8192)])

    def fetch(query: str) -> pa.Table:
        # The result is Arrow already, so nothing is copied.
        return context.sql(query).to_arrow_table()

    for case in cases:
        yield [partial(fetch, case.sql(form)) for form in ("offsets", "views")]


def polars_ways(table: pa.Table, cases: list[Case]) -> Iterator[Ways]:
    import polars as pl

    assert pl.thread_pool_size() == 1
    frame = pl.from_arrow(table).lazy()
    for case in cases:
        query = frame.group_by(case.keys).agg(pl.sql_expr(case.select_list()))
        yield [partial(query.collect, engine=engine) for engine in ("in-memory", "streaming")]


PEERS = {
    "ClickHouse": clickhouse_ways,
    "DuckDB": duckdb_ways,
    "DataFusion": datafusion_ways,
    "Polars": polars_ways,
}


def measure_case(case: Case, ways: Ways, effort: Effort) -> Measurement:
    """Runs each way once, and then repeats the fastest."""
    user_seconds = os.times().user
    first, answer = timed(ways[0])
    # User time leaves out the page faults, which can triple the time of a first run.
    user_seconds = os.times().user - user_seconds
    digest = digest_of(case, answer)
    del answer
    if user_seconds >= effort.slow_seconds:
        return Measurement(first, digest, is_cold=True)
    times = [first, *(timed(way)[0] for way in ways[1:])]
    fastest = ways[times.index(min(times))]
    return Measurement(effort.best_time(fastest, earlier=[min(times)]), digest)


def measure(peer: str, input_dir: Path, names: list[str], effort: Effort) -> list[Measurement]:
    """Measures the named cases, which all read the table in `input_dir`."""
    cases = [CASES[name] for name in names]
    table = read_table(input_dir, sorted({column for case in cases for column in case.columns()}))
    runs = zip(cases, PEERS[peer](table, cases), strict=True)
    return [measure_case(case, ways, effort) for case, ways in runs]
