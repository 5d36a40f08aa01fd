"""The row API beside a hashbrown map. The benchmark runs both, and compares their answers."""

from .benchmark import Benchmark
from .markdown import print_table


def run(benchmark: Benchmark, rows: int, runs: int) -> None:
    table = []
    for line in benchmark.run("sweep", f"--rows={rows}", f"--runs={runs}"):
        times = [f"{float(line[engine]):.3f}" for engine in ("memctx", "hashbrown")]
        table.append([f"{int(line['keys']):,}", *times, line["ratio"]])
    header = ["Keys", "memctx", "hashbrown", "memctx / hashbrown"]
    print_table(f"A sum of {rows:,} rows by random integer keys, in seconds", header, table, 0)
