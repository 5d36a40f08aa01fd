"""Prints the tables."""

from collections.abc import Iterable, Sequence


def print_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1
) -> None:
    """The columns after the first `text_columns` hold numbers, and are aligned to the right."""
    print(f"### {title}\n")
    print(f"| {' | '.join(header)} |")
    print("|" + "---|" * text_columns + "--:|" * (len(header) - text_columns))
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print(flush=True)
