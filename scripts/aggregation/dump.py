"""Reads the tables that the benchmark writes, and digests the answers to db-benchmark's cases."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from .measurement import Digest
from .queries import CASES, Case

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa


def read_column(stem: Path) -> pa.Array:
    """Each of a column's Arrow buffers is a file, whose extension tells what it holds."""
    import pyarrow as pa

    def buffer(extension: str) -> pa.Buffer | None:
        path = stem.with_suffix(f".{extension}")
        return pa.OSFile(str(path)).read_buffer() if path.exists() else None

    validity = buffer("validity")
    if (offsets := buffer("offsets")) is not None:
        buffers = [validity, offsets, buffer("text")]
        return pa.Array.from_buffers(pa.string(), offsets.size // 4 - 1, buffers)
    for extension, kind in (("i32", pa.int32()), ("f64", pa.float64())):
        if (values := buffer(extension)) is not None:
            return pa.Array.from_buffers(kind, values.size // kind.byte_width, [validity, values])
    raise FileNotFoundError(f"the benchmark wrote no column {stem}")


def read_table(directory: Path, names: list[str]) -> pa.Table:
    """Only the columns that have a NULL are declared nullable."""
    import pyarrow as pa

    columns = {name: read_column(directory / name) for name in names}
    fields = [pa.field(name, c.type, nullable=c.null_count > 0) for name, c in columns.items()]
    return pa.table(columns, schema=pa.schema(fields))


def read_answer(directory: Path, case: str) -> pa.Table:
    import pyarrow.compute

    keys = CASES[case].keys
    if case != "q7":
        return read_table(directory, keys + CASES[case].outputs())
    # The operator gives the maximum and the minimum, and evaluates no expressions.
    table = read_table(directory, [*keys, "a0", "a1"])
    difference = pyarrow.compute.subtract(table["a0"], table["a1"])
    return table.select(keys).append_column("a0", difference)


def digest_of(case: Case, answer: pa.Table | pl.DataFrame) -> Digest:
    """Counts the groups, hashes their keys, and sums each aggregate with a weight for each key.

    The weights make the sum change if a value is given to the wrong group.
    """
    import polars as pl

    is_from_polars = isinstance(answer, pl.DataFrame)
    # Converting a large answer in slices spares a copy of all its strings.
    starts = range(0, len(answer), 1 << 18)
    keys = (pl.DataFrame(answer.select(case.keys).slice(start, starts.step)) for start in starts)
    # With 32 bits of each hash, no sum of them overflows.
    hashes = pl.concat([part.hash_rows(seed=1) for part in keys]) // (1 << 32)
    weights = 1 + hashes / (1 << 32)
    totals, nulls = [], []
    for aggregate, name in zip(case.aggregates, case.outputs(), strict=True):
        values = pl.Series(answer[name])
        totals.append((values.cast(pl.Float64) * weights).sum())
        # Where SQL's sum of only NULLs is NULL, Polars gives 0.
        is_comparable = not (is_from_polars and aggregate.startswith("sum"))
        nulls.append(hashes.filter(values.is_null()).sum() if is_comparable else None)
    return Digest([len(answer), hashes.sum()], totals, nulls)
