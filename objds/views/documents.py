"""A view's rows in stored order, with their lengths, which are read a few shards at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import xxhash

from objds.cache.plans import CachedPlan
from objds.fetching.columns import Plan
from objds.fetching.slices import SequencePlan
from objds.fetching.storage import RowStorage
from objds.format.digest import digest_of
from objds.sampling.arrays import numbers_in
from objds.schema import DataAttribute
from objds.views.view import View

_ROWS_AT_ONCE = 2**20
_SHARDS_AT_ONCE = 256


class Documents:
    """A view's rows as documents. A *part* is those in one shard; `shards` and `edges` give its shard and bounds."""

    def __init__(self, view: View, lengths: DataAttribute | np.ndarray) -> None:
        """`lengths` is an attribute to measure, or a length for each row in the view's order."""
        grouped = view.grouped()
        self.storage, self.shards, self.edges = view.storage, grouped.shards, np.append(0, grouped.ends)
        self.order = grouped.order
        """Each document's index in the given view, or None if the view is in stored order."""
        self.view = view if self.order is None else view.select(self.order)
        self._lengths = (
            lengths if self.order is None or isinstance(lengths, DataAttribute) else lengths[self.order]
        )

    def __len__(self) -> int:
        return int(self.edges[-1])

    def lengths(self, parts: Sequence[int]) -> Iterator[np.ndarray]:
        """The documents' lengths, for each of these parts in turn."""
        parts = np.asarray(parts, np.int64).tolist()
        sizes = np.diff(self.edges)[parts]
        while len(sizes):
            count = max(1, int(sizes[:_SHARDS_AT_ONCE].cumsum().searchsorted(_ROWS_AT_ONCE, "right")))
            lengths = self._read(numbers_in(self.edges[parts[:count]], sizes[:count]))
            yield from np.split(lengths, sizes[: count - 1].cumsum())
            parts, sizes = parts[count:], sizes[count:]

    def named_row(self, number: int) -> str:
        """A document's name for messages, by which the user can find it."""
        index = number if self.order is None else int(self.order[number])
        row = int(self.view.global_rows(number)[0])
        return f"Row {index}" + f" (global row {row})" * (row != index)

    @property
    def measure(self) -> str:
        """A name for what the lengths measure."""
        given = self._lengths
        return repr(given.name) if isinstance(given, DataAttribute) else digest_of([given.astype("<i8").data])

    def cached(self, purpose: str, make: Callable[[], Iterable[np.ndarray]]) -> CachedPlan:
        """A plan over these documents, which one process makes for its node. `purpose` is the rest of its cache key."""
        snapshot = self.storage.snapshot
        key = digest_of([f"{snapshot.content} {self.view.digest} {purpose}".encode()])
        return CachedPlan(self.storage.options.cache, snapshot.dataset_id, key, make)

    def changes(self, parts: int | None = None) -> str:
        """Identifies how the lengths in the first `parts` differ from those that the shards were saved with.

        With the dataset's content, it identifies the lengths, and takes no request while they have no edits.
        """
        if not isinstance(self._lengths, DataAttribute):
            return ""
        contents, hashes = self.storage.snapshot.contents, self._change_hashes[:parts]
        identity = contents.storage[self._lengths.name].identity
        saved_as = [era.attributes[identity].name for era in contents.eras[:1] if identity in era.attributes]
        changed = np.flatnonzero(hashes).astype("<i8")
        return digest_of([repr(saved_as).encode(), changed.tobytes(), hashes[changed].tobytes()])

    def digests(self, outline: str, version: int, parts: int | None = None) -> list[str]:
        """The digests of units that depend on these lengths, in a state saved at that version.

        A state of order 2 may hold their `outline` alone, which is enough while no edit has touched the attribute.
        """
        if not isinstance(self._lengths, DataAttribute):
            return [outline]
        name, snapshot = self._lengths.name, self.storage.snapshot
        edits = (one.get("changes", {}) for one in snapshot.log[version:])
        is_touched = version > snapshot.version or any(
            name in (*one.get("updated", ()), *one.get("added", ()), *one.get("renamed", {}).values())
            for one in edits
        )
        return [digest_of([f"{outline} {self.changes(parts)}".encode()]), *[outline] * (not is_touched)]

    @cached_property
    def _change_hashes(self) -> np.ndarray:
        """For each part, a hash of its lengths, or 0 if they are as saved."""
        assert isinstance(self._lengths, DataAttribute)
        kept = self.storage.snapshot.contents.storage[self._lengths.name]
        if not (kept.files or kept.patches):
            return np.zeros(len(self.shards), "<u8")
        edits = [(one.first, one.shard.digest) for one in kept.files], [one.digest for one in kept.patches]
        plan = self.cached(f"changes {kept.identity} {edits}", partial(_hash_changes, self, self._lengths))
        return np.frombuffer(plan.words.tobytes(), "<u8")

    def _read(self, numbers: np.ndarray) -> np.ndarray:
        attribute = self._lengths
        if isinstance(attribute, np.ndarray):
            return attribute.take(numbers)
        return lengths_of(self.storage, attribute, self.view.global_rows(numbers))


def _hash_changes(documents: Documents, attribute: DataAttribute) -> Iterator[np.ndarray]:
    storage, edges, hashes = documents.storage, documents.edges, np.zeros(len(documents.shards), "<u8")
    was_saved, edited = (one[documents.shards] for one in storage.edits_of(attribute))
    parts = np.flatnonzero(edited).tolist()
    for part, lengths in zip(parts, documents.lengths(parts), strict=True):
        rows = documents.view.global_rows(slice(edges[part], edges[part + 1]))
        if not was_saved[part] or (lengths != lengths_of(storage, attribute, rows, as_saved=True)).any():
            hashes[part] = xxhash.xxh3_64_intdigest(lengths.astype("<i8").data) | 1
    yield hashes.view("<u4")


def lengths_of(
    storage: RowStorage, attribute: DataAttribute, rows: np.ndarray, as_saved: bool = False
) -> np.ndarray:
    """Each global row's length: its first variable dimension, else its seconds or bytes. Downloads no shard."""
    read = storage.backend().read_saved if as_saved else storage.read_ranged
    if attribute.shape == (None,):
        return np.asarray(read(SequencePlan(storage.shards, [attribute]), rows)[0])
    ((_, starts, stops, shapes),) = read(Plan(storage.shards, [attribute], values=False), rows)
    return attribute.datatype.lengths(stops - starts, shapes)
