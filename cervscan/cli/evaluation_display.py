"""Showing an evaluation's figures."""

from typing import Any

from rich.console import Console

from cervscan.cli.display import table
from cervscan.evaluation import words


def print_evaluation(figures: dict[str, Any], console: Console, is_brief: bool = False) -> None:
    """Print the tables, what they are of, and last any verdict. Brief is the first table alone."""
    for each in words.tables(figures)[: 1 if is_brief else None]:
        console.print(f"\n{each.title}")
        console.print(table(each.header, each.rows))
    missed = [] if is_brief else words.missed_slides(figures)
    for line in (*missed, *words.subjects(figures), figures["description"], *figures["warnings"]):
        console.print(line)
    if comparison := figures.get("comparison"):
        console.print(f"\nThe new model against the old: {comparison['verdict']}.", style="bold")
        for reason in comparison["why"]:
            console.print(f"  {reason}")
