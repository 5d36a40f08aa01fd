#!/usr/bin/env python3
"""Times memctx's aggregation beside ClickHouse, DuckDB, DataFusion and Polars.

Checks that all the answers agree, and prints Markdown tables. Every engine has one thread and the
same input, already in memory, and computes its whole result. The peers are installed from PyPI
into target/compare-aggregation/venv on the first run.
"""

import argparse
import os
from pathlib import Path

from aggregation import db_benchmark, environment, queries, sweep, tpch
from aggregation.benchmark import AMPLE, MIB, Benchmark
from aggregation.measurement import Effort, SavedPeers

SUITES = {"tpch": list(tpch.CASES), "db-benchmark": list(queries.CASES), "sweep": []}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, help="default: all, or those that --cases names")
    add("--cases", nargs="+", choices=[case for cases in SUITES.values() for case in cases])
    add(
        "--limits",
        nargs="+",
        type=positive,
        metavar="MIB",
        help=f"memory limits, where {AMPLE // MIB} is called ample; default: each suite's own",
    )
    add("--runs", type=positive, default=3, help="each figure is the best of so many (default: 3)")
    add(
        "--repeat-seconds",
        type=float,
        default=1.5,
        metavar="SECONDS",
        help="a peer does not repeat a query once it has had this long (default: 1.5)",
    )
    add("--rows", type=positive, default=10_000_000, help="for db-benchmark and sweep")
    add("--reuse-peers", action="store_true", help="run a peer only where no result is saved")
    add(
        "--peers-file",
        type=Path,
        default=environment.WORK / "peers.json",
        metavar="FILE",
        help="where every run saves the peers' times and the digests of their answers",
    )
    add("--prepare", action="store_true", help="install, generate and build, then stop")

    add = parser.add_argument_group("db-benchmark").add_argument
    add("--variants", nargs="+", choices=queries.VARIANTS, default=queries.VARIANTS)
    add("--apis", nargs="+", choices=["column", "row"], default=[], help="default: all")
    add(
        "--slow-seconds",
        type=float,
        default=5,
        metavar="SECONDS",
        help="a peer runs a case only once if that takes this much user CPU time (default: 5)",
    )
    add("--threads", nargs="+", type=positive, default=[1], help="memctx's; a peer always has one")

    add = parser.add_argument_group("tpch").add_argument
    add("--chart", type=Path, help="default: docs/aggregation.svg, if every case and limit is run")

    args = parser.parse_args()
    if not args.suites:
        args.suites = [suite for suite in SUITES if not args.cases or chosen_cases(args, suite)]
    for suite in args.suites:
        if SUITES[suite] and not chosen_cases(args, suite):
            parser.error(f"--cases names no case of {suite}")
    return args


def chosen_cases(args: argparse.Namespace, suite: str) -> list[str]:
    return [case for case in SUITES[suite] if not args.cases or case in args.cases]


def main() -> None:
    args = parse_arguments()
    # Polars reads this once, when it is imported. The peers' processes inherit it.
    os.environ["POLARS_MAX_THREADS"] = "1"
    environment.enter_venv()
    benchmark = Benchmark.build()
    if "tpch" in args.suites:
        tpch.generate_lineitem()
    if args.prepare:
        return

    effort = Effort(args.runs, args.repeat_seconds, args.slow_seconds)
    saved = SavedPeers(args.peers_file, reuse=args.reuse_peers)
    limits = [mebibytes * MIB for mebibytes in args.limits or []]
    if "tpch" in args.suites:
        cases, limits_run = chosen_cases(args, "tpch"), limits or tpch.LIMITS
        is_whole = cases == SUITES["tpch"] and limits_run == tpch.LIMITS
        chart = args.chart or (environment.ROOT / "docs/aggregation.svg" if is_whole else None)
        tpch.run(benchmark, cases, limits_run, effort, saved, chart)
    if "db-benchmark" in args.suites:
        selection = db_benchmark.Selection(
            cases=chosen_cases(args, "db-benchmark"),
            variants=args.variants,
            apis=args.apis,
            threads=args.threads,
            limits=limits or db_benchmark.LIMITS,
            rows=args.rows,
        )
        db_benchmark.run(benchmark, selection, effort, saved)
    if "sweep" in args.suites:
        sweep.run(benchmark, args.rows, args.runs)


if __name__ == "__main__":
    main()
