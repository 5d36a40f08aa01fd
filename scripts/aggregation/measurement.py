"""How a peer is timed, how answers are compared, and how results are kept between runs."""

import json
import math
import multiprocessing
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from .environment import PEER_PACKAGES

T = TypeVar("T")

# Engines add floats in different orders, which moves a digest's totals by about 1e-15 of their
# size. One wrong row among ten million moves them by about 1e-7.
TOLERANCE = 1e-11


@dataclass(frozen=True)
class Digest:
    """A summary of an answer that ignores the order of its rows."""

    # Counts and hashes, which must be equal.
    exact: list[int]
    # Sums of floats, which must be within the tolerance.
    totals: list[float] = field(default_factory=list)
    # For each aggregate, a hash of the groups in which it is NULL. None if that is not comparable.
    nulls: list[int | None] = field(default_factory=list)

    def agrees_with(self, other: "Digest") -> bool:
        totals = zip(self.totals, other.totals, strict=True)
        nulls = zip(self.nulls, other.nulls, strict=True)
        return (
            self.exact == other.exact
            and all(math.isclose(a, b, rel_tol=TOLERANCE, abs_tol=TOLERANCE) for a, b in totals)
            and all(a is None or b is None or a == b for a, b in nulls)
        )


def check_agreement(case: str, digests: Mapping[str, Digest]) -> None:
    """Ends the script unless all the engines gave the same answer."""
    if not all(a.agrees_with(b) for a in digests.values() for b in digests.values()):
        lines = (f"  {engine}: {digest}" for engine, digest in digests.items())
        sys.exit("\n".join([f"the answers to {case} differ:", *lines]))


@dataclass(frozen=True)
class Measurement:
    """An engine's best time on one case, or else why it has none."""

    seconds: float | None = None
    digest: Digest | None = None
    failure: str = ""
    # Whether the time is that of a first run which was too slow to be followed by another.
    is_cold: bool = False

    def cell(self) -> str:
        return self.failure if self.seconds is None else f"{self.seconds:.3f}{'†' * self.is_cold}"


@dataclass(frozen=True)
class Effort:
    """How often a peer runs a query."""

    runs: int
    # A query is not repeated once its runs have taken this long.
    repeat_seconds: float
    # A db-benchmark case gets only its first run if that takes this much user CPU time.
    slow_seconds: float

    def best_time(self, execute: Callable[[], object], earlier: Sequence[float] = ()) -> float:
        """Runs `execute` as often as the effort allows, counting the `earlier` times."""
        times = list(earlier) or [timed(execute)[0]]
        while len(times) < self.runs and sum(times) < self.repeat_seconds:
            times.append(timed(execute)[0])
        return min(times)


def timed(execute: Callable[[], T]) -> tuple[float, T]:
    """Returns the seconds that `execute` took, and its result. Freeing the result is not timed."""
    start = time.perf_counter()
    result = execute()
    return time.perf_counter() - start, result


def send_result(job: Callable[[], object], pipe: Connection) -> None:
    pipe.send(job())


def in_fresh_process(job: Callable[[], T], timeout_seconds: float | None = None) -> T:
    """Runs `job`, which must be picklable, in a new interpreter. May raise TimeoutError."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_result, args=(job, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout_seconds):
            raise TimeoutError
        result: T = receiver.recv()
        # Lets the engine remove its temporary files.
        process.join(10)
        return result
    except EOFError:
        sys.exit(f"a peer's process ended without a result: {job}")
    finally:
        process.kill()
        process.join()


class SavedPeers:
    """The peers' measurements, in a file that each new one is added to.

    A key names all that a measurement depends on but the machine and the peers' versions. A file
    from other versions is ignored.
    """

    def __init__(self, path: Path, *, reuse: bool) -> None:
        self.path = path
        content = json.loads(path.read_text()) if path.exists() else {}
        self.entries = content["results"] if content.get("versions") == PEER_PACKAGES else {}
        self.usable = set(self.entries) if reuse else set()

    @staticmethod
    def name(key: Sequence[object]) -> str:
        return "/".join(map(str, key))

    def __contains__(self, key: Sequence[object]) -> bool:
        """Whether there is a measurement from this run, or from an earlier run that is reused."""
        return self.name(key) in self.usable

    def __getitem__(self, key: Sequence[object]) -> Measurement:
        entry = self.entries[self.name(key)]
        digest = Digest(**entry["digest"]) if entry["digest"] else None
        return Measurement(**{**entry, "digest": digest})

    def __setitem__(self, key: Sequence[object], measurement: Measurement) -> None:
        self.entries[self.name(key)] = asdict(measurement)
        self.usable.add(self.name(key))
        content = {"versions": PEER_PACKAGES, "results": self.entries}
        self.path.write_text(json.dumps(content, indent=1))
