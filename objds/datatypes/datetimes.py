"""The type datetime64: instants, stored as NumPy's counts of a unit since 1970."""

import datetime
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from objds.datatypes.base import to_json
from objds.datatypes.casts import Refused
from objds.datatypes.numbers import Numbers
from objds.datatypes.previews import Preview, Prose, listed_briefly


class Datetimes(Numbers):
    names = ("datetime64", *(f"datetime64[{unit}]" for unit in ("D", "s", "ms", "us")))
    feature = "datetimes"
    looks_like_picture = False

    @classmethod
    def name_for(cls, dtype: np.dtype[Any]) -> str | None:
        """Nanoseconds are the default, as in pandas and xarray."""
        return "datetime64" if dtype.name == "datetime64[ns]" else super().name_for(dtype)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("M8[ns]" if self.name == "datetime64" else self.name)

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype("<i8")

    exported_dtype = stored_dtype

    def cast(self, values: np.ndarray, unsafe: bool) -> np.ndarray:
        if values.dtype.kind in "OU" or not values.size:
            each = [self.cast(np.asarray(_instant(one)), unsafe) for one in values.reshape(-1).tolist()]
            return np.array(each, self.dtype).reshape(values.shape)
        if values.dtype.kind != "M":
            raise Refused(
                f"values of type {values.dtype} are not times; view counts as datetime64 of their unit", 0
            )
        try:
            result = values.astype(self.dtype, copy=False)
        except OverflowError:  # Older NumPy wraps around instead, which the comparison below finds.
            known = values[~np.isnat(values)]
            farthest = known[np.abs(known.astype(np.int64)).argmax()]
            raise Refused(
                f"{farthest} is outside the range of {self.dtype}. Declare a coarser unit"
            ) from None
        if result is values or unsafe:
            return result
        changed = (result.astype(values.dtype) != values) & ~np.isnat(values)
        if changed.any():
            raise Refused(
                f"{values[changed][0]} can't be stored as {self.dtype} unchanged. Declare another type, or pass "
                'cast="unsafe"',
                int(np.nonzero(changed)[0][0]) if values.ndim else None,
            )
        return result

    def preview(self, raw: Any) -> Preview:
        return Prose(self.brief(raw))

    def brief(self, raw: Any) -> str:
        return listed_briefly(np.asarray(np.datetime_as_string(raw, unit="auto")))

    def plain(self, raw: Any) -> Any:
        return np.where(np.isnat(raw), np.array(None), np.datetime_as_string(raw)).tolist()

    def json_texts(self, raws: Any, binary: bool) -> Iterable[str]:
        return (to_json(self.plain(row)) for row in raws)

    def to_arrow(self, pa: Any, values: Any, binary: bool) -> Any:
        return pa.array(values.view(self.dtype).reshape(-1))


def _instant(value: Any) -> np.datetime64:
    """A date as a `datetime64`, in UTC if it has a time zone."""
    try:
        if hasattr(value, "to_datetime64"):  # pandas', which has nanoseconds
            return np.datetime64(value.to_datetime64())
        if isinstance(value, str) and value.endswith("Z"):
            value = value[:-1]
        if isinstance(value, datetime.datetime) and value.tzinfo:
            value = value.astimezone(datetime.UTC).replace(tzinfo=None)
        if isinstance(value, str | datetime.date | np.datetime64):
            return np.datetime64(value)
    except ValueError:
        pass
    raise Refused(f"{value!r:.60} is not a time")
