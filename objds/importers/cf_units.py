"""CF's units, which have many spellings, and its times, whose epoch writers choose anew for each file."""

import datetime
import re
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

_UNITS = re.compile(
    r"(\w+?)s? since (\d+)-(\d+)-(\d+)(?:[ T](\d+)(?::(\d+))?(?::(\d+)(?:\.0*)?)?)? ?(?:Z|UTC|\+00:?00)?"
)
_SECONDS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}
_SAME_CALENDARS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_FIRST_GREGORIAN_YEAR = 1583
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
    scale: Fraction
    offset: Fraction


def spelled(units: str | None, calendar: str | None) -> dict[str, Any]:
    """In one spelling, as far as the units can be parsed."""
    units = " ".join((units or "").split())
    if " since " not in units:
        return {"units": _product(units) or units} if units else {}
    calendar = (calendar or "standard").lower()
    if time := _UNITS.fullmatch(units):
        numbers = [int(number or 0) for number in time.groups()[1:]]
        units = "{}s since {:04}-{:02}-{:02} {:02}:{:02}:{:02}".format(time[1].lower(), *numbers)
        if calendar == "proleptic_gregorian" and numbers[0] >= _FIRST_GREGORIAN_YEAR:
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


def shift_between(units: str, target: str, calendar: str) -> Shift | None:
    """What turns counts of `units` into counts of `target`; None if that is not plain."""
    ours, theirs = _in_seconds(units, calendar), _in_seconds(target, calendar)
    if ours is None or theirs is None:
        return None
    return Shift(Fraction(ours[0], theirs[0]), Fraction(ours[1] - theirs[1], theirs[0]))


def _in_seconds(units: str, calendar: str) -> tuple[int, int] | None:
    """The unit and the epoch."""
    if not (time := _UNITS.fullmatch(units)) or time[1] not in _SECONDS:
        return None
    year, month, day, hour, minute, second = (int(number or 0) for number in time.groups()[1:])
    days = None
    with suppress(ValueError):
        if calendar == "360_day":
            days = 360 * year + 30 * month + day
        elif calendar == "noleap":
            days = 365 * year + datetime.date(2001, month, day).toordinal()
        elif calendar == "proleptic_gregorian" or (calendar == "standard" and year >= _FIRST_GREGORIAN_YEAR):
            days = datetime.date(year, month, day).toordinal()
    return None if days is None else (_SECONDS[time[1]], 86400 * days + 3600 * hour + 60 * minute + second)
