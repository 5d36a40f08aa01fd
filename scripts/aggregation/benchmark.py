"""Builds and runs benches/aggregate, which measures memctx."""

import csv
import json
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from .environment import ROOT

MIB = 1 << 20
AMPLE = 4096 * MIB

# One line of the benchmark's output, by the names in its header.
Line = dict[str, str]


@dataclass(frozen=True)
class Benchmark:
    executable: str

    @classmethod
    def build(cls) -> Self:
        command = ["cargo", "bench", "--bench=aggregate", "--no-run"]
        command.append("--message-format=json-render-diagnostics")
        messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
        return cls(next(m["executable"] for m in messages if m.get("executable")))

    def run(self, suite: str, *arguments: str) -> list[Line]:
        output = subprocess.check_output([self.executable, "--bench", suite, *arguments], text=True)
        return list(csv.DictReader(output.splitlines(), delimiter="\t"))


def list_option(name: str, values: Iterable[object]) -> str:
    return f"--{name}={','.join(map(str, values))}"


def limit_label(limit: int) -> str:
    return "ample" if limit == AMPLE else f"{limit // MIB} MiB"
