"""Units and times of the CF conventions: one spelling for each unit, and conversion between time epochs."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from objds.errors import ConfigError

NOT_A_TIME = np.iinfo(np.int64).min
"""NumPy's NaT as an integer, which is also how xarray stores it."""

_DATE = re.compile(
    r"(\d{1,6})(?:-(\d\d?)(?:-(\d\d?)(?:[ T](\d\d?)(?::(\d\d)(?::(\d\d)(?:\.(?P<fraction>\d{1,9}))?)?)?"
    r"(?:Z|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d))?)?)?)?"
)
_NUMPY_UNITS = {
    "D": "day",
    "h": "hour",
    "m": "minute",
    "s": "second",
    "ms": "millisecond",
    "us": "microsecond",
    "ns": "nanosecond",
}
_FLOAT_SLACK_SECONDS = Fraction(1, 2000)
_UNITS = re.compile(
    r"(\w+?)s? since (\d+)-(\d+)-(\d+)(?:[ T](\d+)(?::(\d+))?(?::(\d+)(?:\.(?P<fraction>\d*))?)?)?"
    r" ?(?:Z|UTC|(?P<sign>[-+ ])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?"
)
_SECONDS = {
    name: seconds
    for names, seconds in {
        "day d": Fraction(86400),
        "hour hr h": Fraction(3600),
        "minute min": Fraction(60),
        "second sec s": Fraction(1),
        "millisecond msec": Fraction(1, 10**3),
        "microsecond": Fraction(1, 10**6),
        "nanosecond": Fraction(1, 10**9),
    }.items()
    for name in names.split()
}
_MONTH_DAYS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_FIRST_GREGORIAN_DAY = (1582, 10, 15)
_SAME_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_FACTOR = re.compile(r"([^\W\d]+)(-?[0-9]{1,2})?")
_NAMES = {
    "K": "kelvin degk deg_k degrees_k",
    "degC": "celsius degc deg_c degrees_c degree_celsius degrees_celsius",
    "m": "meter meters metre metres",
    "s": "sec second seconds",
    "kg": "kilogram kilograms",
    "Pa": "pascal pascals",
    "hPa": "mbar millibar millibars",
    "degree": "deg degrees",
    "degrees_north": "degree_north degree_n degrees_n",
    "degrees_east": "degree_east degree_e degrees_e",
}
_SYMBOLS = {name: symbol for symbol, names in _NAMES.items() for name in names.split()}


class Shift(NamedTuple):
    """A linear conversion of times from one unit and epoch to another."""

    scale: Fraction
    offset: Fraction
    seconds: Fraction = Fraction(1)
    """The length of the target unit, in seconds."""

    @property
    def is_whole(self) -> bool:
        return self.scale.denominator == self.offset.denominator == 1

    @property
    def changes_nothing(self) -> bool:
        return self.scale == 1 and self.offset == 0

    def of_floats(self, counts: Any) -> Any:
        """Convert float counts. The division comes last, so that 54 hours are exactly 2.25 days."""
        divisor = math.lcm(self.scale.denominator, self.offset.denominator)
        return (
            counts.astype("float64") * float(self.scale * divisor) + float(self.offset * divisor)
        ) / float(divisor)


def spelled(units: str | None, calendar: str | None) -> dict[str, Any]:
    """The units and calendar in a canonical spelling, as far as they can be parsed."""
    units = " ".join((units or "").split())
    if " since " not in units:
        return {"units": _product(units) or units} if units else {}
    calendar = (calendar or "standard").lower()
    if time := _UNITS.fullmatch(units):
        numbers = [int(number or 0) for number in time.groups()[1:7]]
        if not _seconds_beyond(time):
            units = "{}s since {:04}-{:02}-{:02} {:02}:{:02}:{:02}".format(time[1].lower(), *numbers)
        if calendar == "proleptic_gregorian" and numbers[0] > _FIRST_GREGORIAN_DAY[0]:
            calendar = "standard"
    return {"units": units, "calendar": _SAME_CALENDARS.get(calendar, calendar)}


def _product(units: str) -> str | None:
    """`m/s`, `m s^-1` and `meters second**-1` are all `m s-1`."""
    above, *below = units.replace("**", "").replace("^", "").split("/")
    factors = []
    for text, sign in [
        *((one, 1) for one in re.split("[ .*]", above.strip())),
        *((one, -1) for one in below),
    ]:
        if not (factor := _FACTOR.fullmatch(text.strip())):
            return None
        power = sign * int(factor[2] or 1)
        factors.append(_SYMBOLS.get(factor[1].lower(), factor[1]) + str(power) * (power != 1))
    return " ".join(factors)


def shift_between(found: Mapping[str, Any], target: Mapping[str, Any]) -> Shift | None:
    """The conversion between two time encodings, each a `units` and a `calendar`. None if there is none."""
    if (calendar := found["calendar"]) != target.get("calendar"):
        return None
    ours, theirs = _in_seconds(found["units"], calendar), _in_seconds(target["units"], calendar)
    if ours is None or theirs is None:  # Months have no fixed length.
        return Shift(Fraction(1), Fraction(0)) if found["units"] == target["units"] else None
    return Shift(ours[0] / theirs[0], (ours[1] - theirs[1]) / theirs[0], theirs[0])


def unit_of_instants(meaning: Mapping[str, Any]) -> str | None:
    """NumPy's unit, if an imported attribute counts the times of a NumPy or Arrow datetime type."""
    found = re.fullmatch(r"(?:datetime64|timestamp|date32|date64)(?:\[(\w+).*)?", str(meaning.get("time")))
    return found and {"day": "D", None: "ns"}.get(found[1], found[1])


def units_of_datetimes(unit: str) -> dict[str, Any]:
    """The CF units and calendar of a NumPy or Arrow datetime type with this resolution."""
    return spelled(f"{_NUMPY_UNITS.get(unit, unit)}s since 1970-01-01", None)


def is_gregorian(meaning: Mapping[str, Any]) -> bool:
    """Whether NumPy's datetimes can stand for these times."""
    calendar = meaning["calendar"]
    return calendar in ("standard", "proleptic_gregorian") and bool(_in_seconds(meaning["units"], calendar))


def as_datetimes(counts: np.ndarray, is_missing: np.ndarray, meaning: Mapping[str, Any]) -> np.ndarray:
    """CF times as datetime64: in nanoseconds if they count those, else in microseconds, which reach any year."""
    found, unix = (
        _in_seconds(units, meaning["calendar"]) for units in (meaning["units"], "s since 1970-1-1")
    )
    assert found and unix
    name, tick = (
        ("ns", _SECONDS["nanosecond"]) if found[0] < _SECONDS["microsecond"] else ("us", Fraction(1, 10**6))
    )
    counts, scale = np.where(is_missing, 0, counts), int(found[0] / tick)
    whole = counts.astype(np.int64)
    ticks = whole * scale + round((found[1] - unix[1]) / tick)
    if counts.dtype.kind == "f":
        ticks += ((counts.astype(np.float64) - whole) * scale).round().astype(np.int64)
    return np.where(is_missing, NOT_A_TIME, ticks).view(f"M8[{name}]")


def within_period(counts: np.ndarray, first: Any, last: Any, meaning: Mapping[str, Any]) -> np.ndarray:
    """Which times lie from the start of `first` to the end of `last`. Each is a date of any precision, or None."""
    calendar, is_float = meaning["calendar"], counts.dtype.kind == "f"
    if (found := _in_seconds(meaning["units"], calendar)) is None:
        raise ConfigError(f"Times in {meaning['units']!r} of the calendar {calendar!r} have no certain date.")
    within = np.asarray(~np.isnan(counts))
    periods = [None if date is None else _period(date, calendar) for date in (first, last)]
    if periods[0] and periods[1] and periods[0][0] >= periods[1][1]:
        raise ConfigError(f"{first!s:.40} comes after {last!s:.40}. Give the earlier date first.")
    for end, period in enumerate(periods):
        if period is not None:  # A float may fall just short of the midnight that it stands for.
            slack = min(_FLOAT_SLACK_SECONDS, (period[1] - period[0]) / 2) * is_float
            bound = (period[end] - slack - found[1]) / found[0]
            is_before = counts.astype(np.float64) < float(bound) if is_float else counts < math.ceil(bound)
            within &= np.asarray(is_before, bool) == bool(end)
    return within


def _period(date: Any, calendar: str) -> tuple[Fraction, Fraction]:
    """The start and end, in seconds, of the year, month, day or finer time that a date names."""
    refusal = ConfigError(
        f"{date!r:.60} is no date such as '2020-02' or '2020-02-28T06:00' in the {calendar} calendar."
    )
    if not (match := _DATE.fullmatch(str(date))):
        raise refusal
    given = [int(number) for number in match.groups()[:6] if number is not None]
    year, month, day, hour, minute, second = given + [0, 1, 1, 0, 0, 0][len(given) :]
    days = _day_number(year, month, day, calendar)
    next_month = _day_number(year + month // 12, month % 12 + 1, 1, calendar)
    if (
        days is None
        or next_month is None
        or not day
        or days >= next_month
        or hour > 23
        or max(minute, second) > 59
    ):
        raise refusal
    start = 86400 * days + 3600 * hour + 60 * minute + second + _seconds_beyond(match)
    if len(given) < 3:
        return start, Fraction(
            86400 * (next_month if len(given) == 2 else _day_number(year + 1, 1, 1, calendar) or 0)
        )
    return start, start + Fraction((86400, 3600, 60, 1)[len(given) - 3], 10 ** len(match["fraction"] or ""))


def _in_seconds(units: str, calendar: str) -> tuple[Fraction, Fraction] | None:
    """The length of the unit and the time of the epoch, both in seconds."""
    if not (time := _UNITS.fullmatch(units)) or time[1].lower() not in _SECONDS:
        return None
    year, month, day, hour, minute, second = (int(number or 0) for number in time.groups()[1:7])
    if (days := _day_number(year, month, day, calendar)) is None:
        return None
    return _SECONDS[time[1].lower()], 86400 * days + 3600 * hour + 60 * minute + second + _seconds_beyond(
        time
    )


def _seconds_beyond(time: re.Match[str]) -> Fraction:
    """What an epoch's fraction of a second and its zone add to its date and time."""
    zone = 3600 * int(time["hours"] or 0) + 60 * int(time["minutes"] or 0)
    return Fraction(f"0.{time['fraction'] or 0}") + (zone if time["sign"] == "-" else -zone)


def _day_number(year: int, month: int, day: int, calendar: str) -> int | None:
    if not 1 <= month <= 12 or (calendar in ("standard", "julian") and not year):
        return None
    if calendar == "standard":
        calendar = "julian" if (year, month, day) < _FIRST_GREGORIAN_DAY else "proleptic_gregorian"
    if calendar == "360_day":
        return 360 * year + 30 * month + day
    past = year - (month <= 2)  # The last year whose February is over.
    leap_days = {
        "noleap": 0,
        "all_leap": past,
        "julian": past // 4 - 2,  # So that its 4 October 1582 is the day before the Gregorian 15th.
        "proleptic_gregorian": past // 4 - past // 100 + past // 400,
    }.get(calendar)
    return None if leap_days is None else 365 * year + sum(_MONTH_DAYS[: month - 1]) + day + leap_days
