"""db-benchmark's cases and the variants of its input, as in benches/aggregate/db_benchmark."""

from dataclasses import dataclass

VARIANTS = ["random", "sorted", "zipf", "nulls"]


@dataclass(frozen=True)
class Case:
    keys: list[str]
    # SQL expressions. Every engine's answer names them a0, a1 and so on.
    aggregates: list[str]

    def outputs(self) -> list[str]:
        return [f"a{nth}" for nth in range(len(self.aggregates))]

    def columns(self) -> list[str]:
        """The input columns that the case reads."""
        return self.keys + [v for v in ("v1", "v2", "v3") if any(v in a for a in self.aggregates)]

    def select_list(self) -> list[str]:
        return [f"{a} AS {name}" for a, name in zip(self.aggregates, self.outputs(), strict=True)]

    def sql(self, table: str) -> str:
        keys = ", ".join(self.keys)
        return f"SELECT {keys}, {', '.join(self.select_list())} FROM {table} GROUP BY {keys}"

    def input_name(self, variant: str) -> str:
        """The directory to which the benchmark writes this case's input."""
        return f"sorted-{self.keys[0]}" if variant == "sorted" else variant


CASES = {
    "q1": Case(["id1"], ["sum(v1)"]),
    "q2": Case(["id1", "id2"], ["sum(v1)"]),
    "q3": Case(["id3"], ["sum(v1)", "avg(v3)"]),
    "q4": Case(["id4"], ["avg(v1)", "avg(v2)", "avg(v3)"]),
    "q5": Case(["id6"], ["sum(v1)", "sum(v2)", "sum(v3)"]),
    "q7": Case(["id3"], ["max(v1) - min(v2)"]),
    "q10": Case(["id1", "id2", "id3", "id4", "id5", "id6"], ["sum(v3)", "count(*)"]),
}
