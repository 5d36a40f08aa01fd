"""Seven of db-benchmark's group-by queries, beside four peers that have ample memory.

The benchmark generates the input and writes it to files, from which each peer loads it in a fresh
process.
"""

import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from . import peers
from .benchmark import AMPLE, MIB, Benchmark, Line, limit_label, list_option
from .dump import digest_of, read_answer
from .environment import WORK
from .markdown import print_table
from .measurement import Digest, Effort, Measurement, SavedPeers, check_agreement, in_fresh_process
from .queries import CASES

LIMITS = [AMPLE, 4 * MIB]


@dataclass(frozen=True)
class Selection:
    cases: list[str]
    variants: list[str]
    # Empty for all that the benchmark has.
    apis: list[str]
    threads: list[int]
    limits: list[int]
    rows: int

    def saved_key(self, variant: str, case: str, peer: str) -> tuple[object, ...]:
        return ("db-benchmark", self.rows, variant, case, peer)


class Setting(NamedTuple):
    """One way in which memctx is run."""

    api: str
    threads: int
    limit: int

    def label(self) -> str:
        threads = f", {self.threads} threads" if self.threads > 1 else ""
        return f"{self.api} API, {limit_label(self.limit)}{threads}"


@dataclass
class Result:
    """All that was measured for one case of one variant."""

    ours: dict[Setting, Line] = field(default_factory=dict)
    peers: dict[str, Measurement] = field(default_factory=dict)
    digests: dict[str, Digest] = field(default_factory=dict)

    def seconds(self, setting: Setting) -> float:
        return float(self.ours[setting]["seconds"])

    def ratio(self, setting: Setting) -> float:
        """Our time over the fastest peer's."""
        return self.seconds(setting) / min(m.seconds for m in self.peers.values() if m.seconds)


# One variant's results, by case.
Results = dict[str, Result]


def settings_of(results: Results) -> list[Setting]:
    return list(next(iter(results.values())).ours)


def measure_variant(
    benchmark: Benchmark, variant: str, selection: Selection, effort: Effort, saved: SavedPeers
) -> Results:
    key = partial(selection.saved_key, variant)
    # The cases that have no saved result, by the peer and the input that they need.
    missing: dict[tuple[str, str], list[str]] = {}
    for peer in peers.PEERS:
        for case in selection.cases:
            if key(case, peer) not in saved:
                missing.setdefault((peer, CASES[case].input_name(variant)), []).append(case)

    results = {case: Result() for case in selection.cases}
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        print(f"running {variant}: memctx", file=sys.stderr)
        options = [f"--variants={variant}", f"--rows={selection.rows}", f"--runs={effort.runs}"]
        options += [list_option("limits", selection.limits), f"--dump={scratch}"]
        options += [list_option("threads", selection.threads)]
        options += [list_option("apis", selection.apis)] if selection.apis else []
        options += [f"--dump-input={scratch}"] if missing else []
        for line in benchmark.run("db-benchmark", *selection.cases, *options):
            case, setting = (
                line["case"],
                Setting(line["api"], int(line["threads"]), int(line["limit"])),
            )
            answer = read_answer(Path(scratch, "-".join(map(str, [variant, case, *setting]))), case)
            results[case].ours[setting] = line
            results[case].digests[setting.label()] = digest_of(CASES[case], answer)

        for (peer, input_name), cases in missing.items():
            print(f"running {input_name}: {peer}", file=sys.stderr)
            job = partial(peers.measure, peer, Path(scratch, input_name), cases, effort)
            for case, measurement in zip(cases, in_fresh_process(job), strict=True):
                saved[key(case, peer)] = measurement

    for case, result in results.items():
        result.peers = {peer: saved[key(case, peer)] for peer in peers.PEERS}
        result.digests |= {peer: m.digest for peer, m in result.peers.items() if m.digest}
        check_agreement(f"{case} ({variant})", result.digests)
    return results


def print_variant(variant: str, rows: int, results: Results) -> None:
    settings = settings_of(results)
    table = []
    for case, result in results.items():
        ours = [f"{result.seconds(s):.3f} ({result.ratio(s):.2f}x)" for s in settings]
        table.append([case, *(m.cell() for m in result.peers.values()), *ours])
    if settings:
        means = [geometric_mean(r.ratio(s) for r in results.values()) for s in settings]
        table.append(["Geometric mean", *[""] * len(peers.PEERS), *(f"{m:.2f}x" for m in means)])
    title = f"db-benchmark, {variant}, {rows:,} rows: seconds, and memctx over the fastest peer"
    print_table(title, ["Case", *peers.PEERS, *(f"memctx {s.label()}" for s in settings)], table)
    if any(m.is_cold for result in results.values() for m in result.peers.values()):
        print("† One run only, which includes fetching the answer and first touching memory.\n")


def print_summary(variants: dict[str, Results]) -> None:
    table = []
    for variant, results in variants.items():
        for setting in settings_of(results):
            ratios = {case: result.ratio(setting) for case, result in results.items()}
            worst = max(ratios, key=ratios.__getitem__)
            lines = [result.ours[setting] for result in results.values()]
            most = {
                name: max(float(line[name]) for line in lines)
                for name in ("push_ms", "next_ms", "peak", "spilled", "depth")
            }
            row = [variant, setting.label(), f"{geometric_mean(ratios.values()):.2f}x"]
            row += [f"{ratios[worst]:.2f}x ({worst})"]
            row += [f"{most['push_ms']:.1f}", f"{most['next_ms']:.1f}"]
            row += [f"{most['peak'] / MIB:.1f}", f"{most['spilled'] / MIB:.0f}"]
            table.append([*row, f"{most['depth']:.0f}"])
    header = ["Variant", "memctx", "Geometric mean", "Worst case", "Push, ms", "Next batch, ms"]
    header += ["Peak, MiB", "Spilled, MiB", "Depth"]
    title = "db-benchmark: memctx over the fastest peer, and the most that any case or call took"
    print_table(title, header, table, text_columns=2)


def run(benchmark: Benchmark, selection: Selection, effort: Effort, saved: SavedPeers) -> None:
    variants = {}
    for variant in selection.variants:
        variants[variant] = measure_variant(benchmark, variant, selection, effort, saved)
        print_variant(variant, selection.rows, variants[variant])
    print_summary(variants)
    print("All answers agree.\n")
