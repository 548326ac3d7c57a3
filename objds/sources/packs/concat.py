"""Packs that are cut from all documents laid end to end.

Opening needs only each shard's total. Where its documents begin is looked up when one of its packs is first read.
"""

from typing import Any

import numpy as np

from objds.fetching.slices import SequencePlan, TotalsPlan
from objds.format.digest import damaged, digest_of
from objds.progress import progress_bar
from objds.schema import DataAttribute
from objds.sources.packs.pieces import Pieces, read_pieces
from objds.views.base import Grouped
from objds.views.documents import Documents
from objds.views.indices import as_indices
from objds.views.intervals import numbers_in

# Only every so many documents' places are kept, as *marks*. A read gets the lengths of those in between.
_MARK_EVERY = 16
_TABLES_AT_ONCE = 256
# A shard of this many packs is not downloaded for the few tokens that its neighbour's last pack needs.
_LONG_SHARD = 8


class Concat:
    def __init__(self, documents: Documents, attribute: DataAttribute, length: int, has_eos: bool) -> None:
        self.documents, self.storage = documents, documents.storage
        self._attribute, self._length, self._eos = attribute, length, int(has_eos)
        self._plan = SequencePlan(self.storage.shards, [attribute])
        sizes, shards, options = np.diff(documents.edges), self.storage.shards, self.storage.options
        marks = -(-sizes // _MARK_EVERY)
        self._first_mark = np.append(0, marks.cumsum())
        self._marked = np.append(
            numbers_in(np.zeros_like(marks), marks) * _MARK_EVERY + documents.edges[:-1].repeat(marks),
            len(documents),
        )
        """The document of each mark."""
        totals, found = self._survey()
        self._edges = np.append(0, totals.cumsum())
        """The first token of each part."""
        self.tokens = int(self._edges[-1])
        # Until they are known, a part's later marks stand at its end, which keeps them all in order.
        self._marks = np.append(self._edges[1:].repeat(marks), self.tokens)
        self._marks[self._first_mark[:-1]] = self._edges[:-1]
        self._is_known = np.zeros(len(sizes), bool)
        for part, places in found.items():
            self._note(part, places)
        tight = options.cache_limit is not None and options.cache_limit < shards.cached_sizes.sum()
        self._spills = tight or _LONG_SHARD * length * len(sizes) <= self.tokens

    def __len__(self) -> int:
        return -(-self.tokens // self._length)

    @property
    def digest(self) -> str:
        form = f"concat {self._attribute.name!r} {self._length} {self._eos} {self.tokens}"
        return digest_of([f"{self.documents.view.digest} {form}".encode()])

    def global_rows(self, key: Any) -> np.ndarray:
        return as_indices(key, len(self))

    def grouped(self) -> Grouped:
        """A pack belongs to the shard of its first token."""
        edges = -(-self._edges // self._length)
        used = np.diff(edges) > 0
        return Grouped(self.documents.shards[used], edges[1:][used], None)

    def before(self, row: int) -> "Concat":
        """The last of these had padding where it now has the first tokens of later rows."""
        earlier = Documents(self.documents.view.before(row), self._attribute)
        return Concat(earlier, self._attribute, self._length, bool(self._eos))

    def pieces(self, packs: np.ndarray) -> Pieces:
        starts = packs * self._length
        stops = np.minimum(starts + self._length, self.tokens)
        parts = self._edges[1:].searchsorted(starts, "right"), self._edges[1:].searchsorted(stops)
        if np.count_nonzero(self._is_known[parts[0]] & self._is_known[parts[1]]) < len(packs):
            self._look_up(np.union1d(*parts))
        mark = self._marks.searchsorted(starts, "right") - 1
        firsts = self._marked[mark]
        counts = self._marked[self._marks.searchsorted(stops)] - firsts
        numbers, pack = numbers_in(firsts, counts), np.arange(len(packs)).repeat(counts)
        rows, spilled = self.documents.view.global_rows(numbers), None
        if self._spills and np.count_nonzero(parts[0] != parts[1]):
            spilled = numbers >= self.documents.edges[parts[0] + 1][pack]
        lengths = np.asarray(read_pieces(self.storage, self._plan, rows, spilled)[0])

        # Where each of these documents begins and ends, counted from the start of its pack.
        sizes = lengths + self._eos
        ends = sizes.cumsum()
        ends += (self._marks[mark] - starts - (ends - sizes)[counts.cumsum() - counts])[pack]
        begins = ends - sizes
        within = np.maximum(begins, 0)
        taken = np.minimum(ends, self._length) - within
        kept = (taken > 0).nonzero()[0]
        within = within[kept]
        return Pieces(
            rows[kept],
            lengths[kept],
            within - begins[kept],
            taken[kept],
            pack[kept] * self._length + within,
            stops - starts,
            None if spilled is None else spilled[kept],
        )

    def _survey(self) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """The tokens of each part, and the marks of those whose lengths had to be read for that."""
        documents, storage = self.documents, self.storage
        sizes, totals, found = np.diff(documents.edges), np.zeros(len(documents.shards), np.int64), {}
        is_whole = documents.view.ascends & (
            sizes == (storage.shards.ends - storage.shards.starts)[documents.shards]
        )
        is_whole &= storage.shards is storage.stored  # Edits leave the stored totals behind.
        whole, others = np.flatnonzero(is_whole), np.flatnonzero(~is_whole).tolist()
        plan = TotalsPlan(storage.shards, [self._attribute])
        with progress_bar("Counting tokens", len(sizes), storage.options.progress, "shard") as bar:
            for some in np.split(whole, range(_TABLES_AT_ONCE, len(whole), _TABLES_AT_ONCE)):
                firsts = storage.shards.starts[documents.shards[some]]
                totals[some] = np.asarray(storage.read_ranged(plan, firsts)[0])
                bar.update(len(some))
            for part, lengths in zip(others, documents.lengths(others), strict=True):
                totals[part], found[part] = lengths.sum(), self._places(lengths)
                bar.update()
        return totals + sizes * self._eos, found

    def _look_up(self, parts: np.ndarray) -> None:
        unknown = parts[~self._is_known[parts]].tolist()
        for part, lengths in zip(unknown, self.documents.lengths(unknown), strict=True):
            if lengths.sum() + self._eos * len(lengths) != self._edges[part + 1] - self._edges[part]:
                where = self.storage.shards.where(int(self.documents.shards[part]))
                raise damaged(where, f"the rows of {self._attribute.name!r} don't add up to its values")
            self._note(part, self._places(lengths))

    def _places(self, lengths: np.ndarray) -> np.ndarray:
        """Those of a part's marks, from its start."""
        sums = np.add.reduceat(lengths + self._eos, np.arange(0, len(lengths), _MARK_EVERY))
        places: np.ndarray = sums.cumsum() - sums
        return places

    def _note(self, part: int, places: np.ndarray) -> None:
        """Threads may do this side by side: a search for another part's tokens goes the same way meanwhile."""
        self._marks[self._first_mark[part] : self._first_mark[part + 1]] = places + self._edges[part]
        self._is_known[part] = True
