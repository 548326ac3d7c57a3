"""What the two kinds of Mix have in common: everything but the form of a row."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError, DataError, ObjdsWarning, SchemaError
from objds.loading.stages.functions import Transforming
from objds.sources.rows import Rows
from objds.views.classes import classes_by_attribute
from objds.views.mixed import MixedItems
from objds.views.weights import Weights

SOURCE_NAME = "mix_source"
MOST_SOURCES = 2**16


class Mixing(Transforming):
    transform = None
    view: MixedItems

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | None = None,
        length: int | None = None,
        with_source: bool = False,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(isinstance(name, str) for name in sources)):
            raise ConfigError(f"sources is a dict of datasets by name, not {sources!r:.80}.")
        if len(sources) > MOST_SOURCES:
            raise ConfigError(
                f"A mix has at most {MOST_SOURCES:,} sources, and this one has {len(sources):,}."
            )
        for name, source in sources.items():
            if isinstance(source, Mixing):
                raise ConfigError(f"The source {name!r} is a mix itself. Put its sources in this one.")
            self._require_kind(name, source)
        self.sources = {str(name): source for name, source in sources.items()}
        self.view = MixedItems({name: one.view for name, one in self.sources.items()}, weights, length)
        self._parts, self._with_source = _alike(self.sources), bool(with_source)
        self._as_dict: bool = self._parts[0]._as_dict
        self._names = [*self._parts[0]._forms, *[SOURCE_NAME] * self._with_source]
        if len(set(self._names)) < len(self._names):
            raise ConfigError(
                f"with_source=True adds {SOURCE_NAME!r}, and the sources have an attribute of that name."
            )
        _warn_of_other_classes(self.sources, self._names)
        self.seed_transforms = any(one.seed_transforms for one in self._parts)
        self._some_decode = any(one._decodes for one in self._parts)
        self._some_draw = any(one._draws for one in self._parts)

    def __len__(self) -> int:
        return len(self.view)

    def passes(self, items: int | None = None) -> dict[str, float]:
        """How often each source is gone through, without reading anything.

        Args:
            items: how many are drawn, over all ranks and epochs. By default one epoch's.

        Example:
            >>> mix.passes(steps * batch_size * world_size)
            {'web': 0.35, 'code': 2.1}
        """
        counts = self.view.counts(len(self) if items is None else whole_number("items", items, 0, 2**61))
        return {
            name: count / size
            for name, count, size in zip(self.sources, counts, self.view.sizes, strict=True)
        }

    def locate(self, indices: Any) -> list[tuple[str, int]]:
        """For each index of the mix, the name of its source and its index there.

        Args:
            indices: as a sampler or `loader.indices_at` gives them.

        Example:
            >>> for name, index in mix.locate(loader.indices_at(4711)):
            ...     print(mix.sources[name][index])
        """
        tickets = self.view.global_rows(indices)
        sources = self.view.source_of(tickets)
        places = zip(sources.tolist(), (tickets - self.view.starts[sources]).tolist(), strict=True)
        return [(self.view.names[source], index) for source, index in places]

    def __repr__(self) -> str:
        return f"<Mix of {len(self):,} items from {len(self.sources):,} sources: {self.view.names!r:.200}>"

    @property
    def _decodes(self) -> bool:
        return self._some_decode

    @property
    def _draws(self) -> bool:
        return self._some_draw

    def _split(self, tickets: np.ndarray) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        """Each source that these tickets name, where it occurs among them, and its global rows."""
        parts = self._parts
        return [
            (parts[source], places, parts[source].view.global_rows(indices))
            for source, places, indices in self.view.parts(tickets)
        ]

    def _require_kind(self, name: str, source: Any) -> None:
        raise NotImplementedError


def _alike(sources: Mapping[str, Any]) -> list[Any]:
    """The sources, with their attributes in the first one's order."""
    (first_name, first), alike = next(iter(sources.items())), []
    wanted = first._forms
    for name, source in sources.items():
        forms = source._forms
        if differing := [one for one in wanted | forms if wanted.get(one) != forms.get(one)]:
            ours, theirs = (one.get(differing[0], "no such attribute") for one in (wanted, forms))
            raise SchemaError(
                f"The sources {first_name!r} and {name!r} differ in {differing}: the one has {ours}, and the other "
                f"{theirs}. Give both the same form, or choose the attributes that they share with columns=."
            )
        if source._as_dict != first._as_dict:
            raise ConfigError(
                f"Of {first_name!r} and {name!r}, only one gives dicts. Open both with as_dict=True."
            )
        if list(forms) != list(wanted):
            # A function of a row may count on the order that it has now.
            is_own = type(source).__getitem__.__module__.startswith("objds.")
            if not isinstance(source, Rows) or not (source._as_dict or (source.transform is None and is_own)):
                raise SchemaError(
                    f"The sources {first_name!r} and {name!r} have their attributes in different orders, "
                    f"{list(wanted)} and {list(forms)}. Give both the same."
                )
            held = {one.name for one in source.attributes}
            source = source.with_options(columns=[one for one in wanted if one in held])
        alike.append(source)
    return alike


def _warn_of_other_classes(sources: Mapping[str, Any], attributes: list[str]) -> None:
    """Not an error, since the tasks of one model may each have classes of their own."""
    seen: dict[str, tuple[str, list[str]]] = {}
    for name, source in sources.items():
        with suppress(DataError):
            for attribute, classes in classes_by_attribute(source.view.storage).items():
                first, wanted = seen.setdefault(attribute, (name, classes))
                if attribute in attributes and classes != wanted:
                    problem = (
                        f"The numbers in {attribute!r} stand for other classes in {name!r} than in {first!r}."
                    )
                    return warnings.warn(
                        f"{problem} The mix doesn't renumber them.", ObjdsWarning, stacklevel=3
                    )
    return None


def scattered(parts: list[tuple[np.ndarray, Any]], count: int) -> list[Any]:
    """One list, from the values of several, each given with their places in it."""
    values: list[Any] = [None] * count
    for places, some in parts:
        for place, value in zip(places.tolist(), some, strict=True):
            values[place] = value
    return values
