"""Printing. Stored text is anyone's, so its control characters never reach the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click

from objds.amounts import counted, printable, size_text

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def say(line: object = "", *, error: bool = False) -> None:
    """Print one line."""
    encoding = getattr(sys.stderr if error else sys.stdout, "encoding", None) or "utf-8"
    click.echo(printable(str(line)).encode(encoding, "backslashreplace").decode(encoding), err=error)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2).replace("\x7f", "\\u007f"))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print rows with their columns lined up."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def amount_text(amount: tuple[int, int], noun: str = "object") -> str:
    """A count of objects and their total size, as text."""
    return f"{counted(amount[0], noun)} ({size_text(amount[1])})"
