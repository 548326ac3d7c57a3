"""Packs that are cut from all documents laid end to end.

Opening needs only each shard's total. Where its documents begin is looked up when one of its packs is first read.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from objds.fetching.slices import SequencePlan, TotalsPlan
from objds.format.digest import damaged, digest_of
from objds.progress import progress_bar
from objds.sampling.arrays import numbers_in
from objds.sampling.units import Grouped, RowRuns
from objds.schema import DataAttribute
from objds.sources.packs.fragments import Fragments, Packs, read_fragments
from objds.views.documents import Documents
from objds.views.view import View

# Only every n-th document's token offset is kept, as a *mark*. A read fetches the lengths of the documents in between.
_MARK_EVERY = 16
_TABLES_AT_ONCE = 256


class Concat(Packs):
    def __init__(self, documents: Documents, attribute: DataAttribute, length: int, has_eos: bool) -> None:
        self.documents, self.storage = documents, documents.storage
        self._attribute, self._length, self._eos = attribute, length, int(has_eos)
        self._plan = SequencePlan(self.storage.shards, [attribute])
        sizes = np.diff(documents.edges)
        marks = -(-sizes // _MARK_EVERY)
        self._first_mark = np.append(0, marks.cumsum())
        self._marked = np.append(
            numbers_in(np.zeros_like(marks), marks) * _MARK_EVERY + documents.edges[:-1].repeat(marks),
            len(documents),
        )
        """The document of each mark."""
        purpose = f"totals {attribute.name!r} {documents.changes()}"
        totals = np.frombuffer(
            documents.cached(purpose, partial(_totals, documents, attribute)).words.tobytes(), "<i8"
        )
        self._edges = np.append(0, (totals + sizes * self._eos).cumsum())
        """The first token of each part."""
        # Until they are known, a part's later marks stand at its end, which keeps them all in order.
        self._marks = np.append(self._edges[1:].repeat(marks), self.tokens)
        self._marks[self._first_mark[:-1]] = self._edges[:-1]
        self._is_known = np.zeros(len(sizes), bool)

    def __len__(self) -> int:
        return -(-self.tokens // self._length)

    @property
    def tokens(self) -> int:
        return int(self._edges[-1])

    @property
    def digest(self) -> str:
        return self.digests(self.storage.snapshot.version)[0]

    def digests(self, version: int) -> list[str]:
        form = f"concat {self._attribute.name!r} {self._length} {self._eos} {self.tokens}"
        return self.documents.digests(digest_of([f"{self.documents.view.digest} {form}".encode()]), version)

    def grouped(self) -> Grouped:
        """The packs grouped by shard. A pack belongs to the shard of its first token."""
        edges = -(-self._edges // self._length)
        used = np.diff(edges) > 0
        return Grouped(self.documents.shards[used], edges[1:][used], None)

    def rows_in(self, low: np.ndarray, high: np.ndarray, order: np.ndarray | None) -> RowRuns:
        edges = self._documents_at(
            np.append(low * self._length, np.minimum(high * self._length, self.tokens) - 1)
        )
        return self.documents.view.rows_in(edges[: len(low)], edges[len(low) :] + 1, None)

    def before(self, row: int) -> "Concat":
        """The packs of the rows before `row`. The last has padding where it now has the first tokens of later rows."""
        return self.over(self.documents.view.before(row))

    def over(self, view: View) -> "Concat":
        return Concat(Documents(view, self._attribute), self._attribute, self._length, bool(self._eos))

    def fragments(self, packs: np.ndarray, planned: bool) -> Fragments:
        starts = packs * self._length
        stops = np.minimum(starts + self._length, self.tokens)
        parts = self._edges[1:].searchsorted(starts, "right"), self._edges[1:].searchsorted(stops)
        if np.count_nonzero(self._is_known[parts[0]] & self._is_known[parts[1]]) < len(packs):
            self._look_up(np.union1d(*parts))
        mark = self._marks.searchsorted(starts, "right") - 1
        firsts = self._marked[mark]
        counts = self._marked[self._marks.searchsorted(stops)] - firsts
        numbers, pack = numbers_in(firsts, counts), np.arange(len(packs)).repeat(counts)
        rows = self.documents.view.global_rows(numbers)
        lengths = np.asarray(read_fragments(self.storage, self._plan, rows, planned)[0])

        # Where each of these documents begins and ends, counted from the start of its pack.
        sizes = lengths + self._eos
        ends = sizes.cumsum()
        ends += (self._marks[mark] - starts - (ends - sizes)[counts.cumsum() - counts])[pack]
        begins = ends - sizes
        within = np.maximum(begins, 0)
        taken = np.minimum(ends, self._length) - within
        kept = (taken > 0).nonzero()[0]
        within = within[kept]
        return Fragments(
            rows[kept],
            lengths[kept],
            within - begins[kept],
            taken[kept],
            pack[kept] * self._length + within,
            stops - starts,
        )

    def _documents_at(self, tokens: np.ndarray) -> np.ndarray:
        """The number of the document that holds each of these tokens."""
        self._look_up(np.unique(self._edges[1:].searchsorted(tokens, "right")))
        mark = self._marks.searchsorted(tokens, "right") - 1
        firsts, counts = self._marked[mark], self._marked[mark + 1] - self._marked[mark]
        rows = self.documents.view.global_rows(numbers_in(firsts, counts))
        sizes = np.asarray(self.storage.read_ranged(self._plan, rows)[0]) + self._eos
        ends, heads = sizes.cumsum(), counts.cumsum() - counts
        numbers: np.ndarray = ends.searchsorted(tokens - self._marks[mark] + (ends - sizes)[heads], "right")
        numbers += firsts - heads
        return numbers

    def _look_up(self, parts: np.ndarray) -> None:
        unknown = parts[~self._is_known[parts]].tolist()
        for part, lengths in zip(unknown, self.documents.lengths(unknown), strict=True):
            if lengths.sum() + self._eos * len(lengths) != self._edges[part + 1] - self._edges[part]:
                where = self.storage.shards.where(int(self.documents.shards[part]))
                raise damaged(where, f"the rows of {self._attribute.name!r} don't add up to its values")
            self._note(part, self._places(lengths))

    def _places(self, lengths: np.ndarray) -> np.ndarray:
        """The token offsets of a part's marks, from the part's start."""
        sums = np.add.reduceat(lengths + self._eos, np.arange(0, len(lengths), _MARK_EVERY))
        places: np.ndarray = sums.cumsum() - sums
        return places

    def _note(self, part: int, places: np.ndarray) -> None:
        """Record a part's marks.

        It needs no lock: a search for another part's tokens gives the same result meanwhile.
        """
        self._marks[self._first_mark[part] : self._first_mark[part + 1]] = places + self._edges[part]
        self._is_known[part] = True


def _totals(documents: Documents, attribute: DataAttribute) -> Iterator[np.ndarray]:
    """The number of stored tokens in each part. The block table has it, if the part is a whole unedited shard."""
    storage, sizes = documents.storage, np.diff(documents.edges)
    saved_rows = np.array([shard.rows for shard in storage.snapshot.shards], np.int64)
    was_saved, edited = storage.edits_of(attribute)
    is_whole = (
        documents.view.ascends
        & (sizes == saved_rows[documents.shards])
        & (was_saved & ~edited)[documents.shards]
    )
    whole, others = np.flatnonzero(is_whole), np.flatnonzero(~is_whole).tolist()
    plan, totals = TotalsPlan(storage.shards, [attribute]), np.zeros(len(sizes), "<i8")
    with progress_bar("Counting tokens", len(sizes), storage.options.progress, "shard") as bar:
        for some in np.split(whole, range(_TABLES_AT_ONCE, len(whole), _TABLES_AT_ONCE)):
            totals[some] = np.asarray(
                storage.read_ranged(plan, storage.shards.starts[documents.shards[some]])[0]
            )
            bar.update(len(some))
        for part, lengths in zip(others, documents.lengths(others), strict=True):
            totals[part] = lengths.sum()
            bar.update()
    yield totals.view("<u4")
