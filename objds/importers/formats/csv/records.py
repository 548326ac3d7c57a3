"""Lines split into cells, as the `csv` module does. That has one limit on a cell's size for the whole process."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from objds.importers.tabular.text import MAX_LINE_BYTES

_INSIDE = r'(?>[^"]*+(?:""[^"]*+)*)'
_STAYS_OPEN = re.compile(_INSIDE)


class BadQuote(Exception):
    """A cell begins with a quote, and doesn't end with one."""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoted: bool = True
    """Whether quotes may enclose a cell. Otherwise they are text."""
    spaced: bool = False
    """Whether spaces after a separator are no part of the next cell."""

    def records(self, lines: Iterable[str], strict: bool = True) -> Iterator[tuple[list[str], int]]:
        """Each record's cells, and how many lines have been read. A blank line has no cells."""
        lines, count = iter(lines), 0
        for line in lines:
            count += 1
            if not self.quoted or '"' not in line:
                cells = text.split(self.separator) if (text := line.rstrip("\r\n")) else []
                yield [cell.lstrip(" ") for cell in cells] if self.spaced else cells, count
                continue
            cells, at = [], 0
            while True:
                pieces = []
                if opening := self._opening.match(line, at):
                    at = opening.end()
                    while (end := _end_of(_STAYS_OPEN, line, at)) == len(line) and line:
                        pieces.append(line[at:])
                        line, at = next(lines, ""), 0
                        count += bool(line)
                    pieces.append(line[at:end])
                    at = end + 1
                end = _end_of(self._bare, line, at)
                if strict and opening and (not line or end > at):
                    raise BadQuote
                rest = line[at:end]
                cells.append("".join(pieces).replace('""', '"') + (rest.lstrip(" ") if self.spaced else rest))
                if not line.startswith(self.separator, end):
                    break
                at = end + 1
            yield cells, count

    def whole_records(self, block: str, file: Any) -> tuple[str, int]:
        """Extend a block to the end of its last cell. Also returns how much of it is validly quoted."""
        if not self.quoted or '"' not in block:
            return block, len(block)
        pieces, sound = [], 0
        while True:
            at = 0
            while (end := _end_of(self._cells, block, at)) > at:
                at = end
            pieces.append(block[:at])
            block, sound = block[at:], sound + at
            opening = self._opening.match(block)
            if not opening or not _STAYS_OPEN.fullmatch(block, opening.end()):
                return "".join([*pieces, block]), sound
            lines, size = [block], len(block)
            while size < MAX_LINE_BYTES and (line := file.readline(MAX_LINE_BYTES)):
                lines.append(line)
                size += len(line)
                if not _STAYS_OPEN.fullmatch(line):
                    break
            else:
                return "".join([*pieces, *lines]), sound
            block = "".join(lines)

    def quoted_cells(self, block: str) -> Iterator[str]:
        """What stands between the quotes."""
        return (found[1] for found in self._quoted_cell.finditer(block))

    def opens_a_cell(self, block: str) -> bool:
        return '"' in block and bool(self._cell_start.search(block))

    @cached_property
    def _border(self) -> str:
        return re.escape(self.separator) + r"\r\n"

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        return re.compile(' *"' if self.spaced else '"')

    @cached_property
    def _bare(self) -> re.Pattern[str]:
        return re.compile(f"[^{self._border}]*")

    @cached_property
    def _cell_start(self) -> re.Pattern[str]:
        return re.compile(f"(?<![^{self._border}]){self._opening.pattern}")

    @cached_property
    def _quoted_cell(self) -> re.Pattern[str]:
        return re.compile(f'{self._cell_start.pattern}({_INSIDE})"')

    @cached_property
    def _cells(self) -> re.Pattern[str]:
        """A pattern that matches a few thousand cells at a time, since each takes memory until the match ends."""
        opening, border = self._opening.pattern, self._border
        return re.compile(
            rf'(?:(?>{opening}{_INSIDE}"|(?!{opening})[^{border}]*)(?:[{border}]|\Z)){{0,4096}}'
        )


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at
