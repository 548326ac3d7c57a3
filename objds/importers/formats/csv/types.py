"""What the cells of a CSV column are. A type is chosen from all of them, so that no value changes."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from objds.datatypes.registry import kind_of
from objds.errors import DataError
from objds.importers.options import flags
from objds.importers.surveying.survey import Survey

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", "\\N")
_MISSING = pa.array(MISSING)
_SPACERS = "'\u2019\u00a0\u202f"  # between thousands, in Switzerland and France
_MINUS = "\u2212"
_SIGN = f"[-+{_MINUS}]?"
_INTEGER = f"^{_SIGN}(0|[1-9][0-9]*)$"
_PADDED = "^0[0-9]+$"
_BOOL = "^(?i:true|false)$"
_AMOUNT = r"^[-+(]?(\p{Sc}[-+\pZ]?[0-9][0-9.,]*|[0-9][0-9.,\pZ]*[%\p{Sc}])[-)]?$"
_OTHER_MARK = {".": ",", ",": "."}


def _number(mark: str) -> str:
    whole = f"0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{_OTHER_MARK[mark]}{_SPACERS}][0-9]{{3}})+"
    return f"^{_SIGN}((({whole})([{mark}][0-9]*)?|[{mark}][0-9]+)([eE][-+]?[0-9]+)?|(?i:inf|infinity|nan))$"


class Cell(NamedTuple):
    where: Callable[[], str]
    """Its file and line."""
    text: str


class CellType(NamedTuple):
    arrow: Any
    mark: str = "."

    def convert(self, cells: Any) -> Any:
        if self.arrow == pa.string():
            return cells
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.is_in(cells, _MISSING), None, cells)
        with suppress(pa.ArrowInvalid):
            if self.mark == ".":
                return cells.cast(self.arrow)
        cells = pc.replace_substring_regex(cells, f"^[+]|[{_OTHER_MARK[self.mark]}{_SPACERS}]", "")
        return pc.replace_substring(pc.replace_substring(cells, _MINUS, "-"), ",", ".").cast(self.arrow)


@dataclass
class Evidence:
    """Counts of the cells that fit each reading, and the first cell that doesn't."""

    name: str
    filled: int = 0
    present: int = 0
    """Cells that are neither empty nor a word for missing."""
    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, Cell] = field(default_factory=dict)
    least: int = 0
    most: int = 0
    separators: set[str] = field(default_factory=set)

    def add(self, column: Any, separator: str, where: Callable[[int], Callable[[], str]]) -> None:
        self.separators.add(separator)
        cells = pc.utf8_trim_whitespace(column)
        present = pc.invert(pc.is_in(cells, _MISSING))
        self.filled += _count(pc.not_equal(cells, ""))
        self.present += (count := _count(present))

        def look(kind: str, pattern: str, remember: bool | None) -> Any:
            """Remembers the first cell that matches, or that doesn't."""
            matches = pc.match_substring_regex(cells, pattern)
            self.counts[kind] += _count(matches)
            if remember is not None and kind not in self.firsts:
                row = pc.index(matches if remember else pc.and_not(present, matches), True).as_py()
                if row >= 0:
                    self.firsts[kind] = Cell(where(row), cells[row].as_py())
            return matches

        integers = look("integer", _INTEGER, None)
        long = cells.filter(pc.and_(integers, pc.greater(pc.binary_length(cells), 15))).to_pylist()
        numbers = [int(text[:40].replace(_MINUS, "-")) for text in long]
        self.least, self.most = min([self.least, *numbers]), max([self.most, *numbers])
        self.counts["negative"] += _count(pc.and_(integers, pc.starts_with(cells, "-")))
        if _count(integers) == count:
            self.counts.update({".": count, ",": count})
            return
        for mark in _OTHER_MARK:
            look(mark, _number(mark), False)
            look(f"has {mark}", f"[{mark}]", True)
        look("float", "[eEnN]", None)
        if self.counts["."] < self.present:
            look("padded", _PADDED, None)
            look("bool", _BOOL, False)
            look("amount", _AMOUNT, None)
            look("header", rf"^\Q{self.name}\E$" if self.name and "\\E" not in self.name else "^\0$", True)

    @property
    def marks(self) -> list[str]:
        """The decimal marks with which every cell is a number."""
        return [mark for mark in _OTHER_MARK if self.counts[mark] == self.present]


def choose_types(columns: list[Evidence], survey: Survey) -> list[CellType]:
    clear = {
        one.marks[0]
        for one in columns
        if len(one.marks) == 1 and not kind_of(survey.expected_type(one.name)).is_text
    }
    return [_choose(column, clear, survey) for column in columns]


def _choose(column: Evidence, clear: set[str], survey: Survey) -> CellType:
    name, counts, present = column.name, column.counts, column.present
    expected = survey.expected_type(name) or ""
    wants_float = expected.startswith(("float", "bfloat", "complex"))
    wants_number = wants_float or expected.startswith(("int", "uint", "bool"))
    is_wanted = name not in survey.options.skip and (
        not survey.options.select or name in survey.options.select
    )
    if kind_of(expected).is_label or expected == "string" or not is_wanted or not (present or wants_number):
        return CellType(pa.string())
    if present and counts["bool"] == present:
        return CellType(pa.bool_())
    if wants_number and counts["padded"] and counts["padded"] + counts["integer"] == present:
        return CellType(pa.float64() if wants_float else pa.int64())
    if not column.marks:
        _explain_text(column, wants_number, survey)
        return CellType(pa.string())
    mark = _decimal_mark(column, clear, survey)
    if counts[f"has {_OTHER_MARK[mark]}"] or mark == ",":
        survey.note(f"The numbers in {name!r} were read with the decimal mark {mark!r}. See --decimal.")
    if wants_float or counts[f"has {mark}"] or counts["float"]:
        if wants_float or max(column.most, -column.least) <= 2**53:
            return CellType(pa.float64(), mark)
    elif column.least >= -(2**63) and column.most < 2**63:
        return CellType(pa.int64(), mark)
    elif not counts["negative"] and column.most < 2**64:
        return CellType(pa.uint64(), mark)
    survey.note(f"{name!r} stays text, since no number type holds all of its integers exactly.")
    return CellType(pa.string())


def _decimal_mark(column: Evidence, clear: set[str], survey: Survey) -> str:
    marks, given = column.marks, survey.options.decimal
    example = column.firsts.get("has ,") or column.firsts.get("has .")
    if example is None:
        return "."
    if given in marks:
        return str(given)
    if given:
        raise _refusal(
            column, column.firsts[given], f"which is no number with the decimal mark {given!r}", ""
        )
    has_commas, by_semicolons = column.counts["has ,"], ";" in column.separators
    if len(marks) == 2 and len(clear) == 1:
        marks = list(clear)
    elif len(marks) == 2 and not has_commas and not by_semicolons:
        marks = ["."]
    # Where semicolons don't tell of decimal commas, 1,2 may as well be a list.
    if marks == ["."] or (marks == [","] and (by_semicolons or column.counts["has ."])):
        return marks[0]
    raise _refusal(
        column, example, "which can be read in several ways", "Pass --decimal . or --decimal , for numbers. "
    )


def _explain_text(column: Evidence, wants_number: bool, survey: Survey) -> None:
    """A column that is mostly numbers may have a bad line, or be text: only the user knows."""
    counts, present = column.counts, column.present
    kind = max([*_OTHER_MARK, "bool"], key=counts.__getitem__)
    what = "true or false" if kind == "bool" else "numbers"
    if "header" in column.firsts and counts[kind] + counts["header"] == present > counts["header"]:
        raise DataError(f"{column.firsts['header'].where()}: the header comes again. Remove that line.")
    odd = column.firsts[kind]
    if counts["amount"] and counts["amount"] + counts[kind] == present:
        raise _refusal(column, odd, "a number with a unit", "Save it as plain numbers. ")
    if wants_number or (2 * counts[kind] > present and not counts["padded"]):
        raise _refusal(column, odd, f"among {what}", "Correct it, or leave the cell empty. ")
    if 2 * (counts[kind] + counts["padded"]) >= present:
        survey.note(f"{column.name!r} stays text, for values such as {odd.text!r:.60} ({odd.where()}).")


def _refusal(column: Evidence, cell: Cell, why: str, advice: str) -> DataError:
    return DataError(
        f"{cell.where()}: {column.name!r} holds {cell.text!r:.60}, {why}. {advice}To keep the column as text, pass "
        f"{flags('--type', [f'{column.name}=str'])}"
    )


def _count(mask: Any) -> int:
    return int(mask.true_count)
