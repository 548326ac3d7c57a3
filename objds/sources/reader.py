"""Reader: rows as NumPy arrays, without torch."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, Self

from objds.loading.stages.context import Context, context_of, numpy_seed
from objds.loading.stages.functions import getitem_of
from objds.loading.stream import Streaming
from objds.sources.rows import INDEX_NAME, Rows
from objds.views.indices import is_one_index


class Reader(Rows, Streaming):
    """A version of a dataset. An index gives a dict of arrays; a slice or a list of indices, a batch of them.

    Args:
        config: the dataset.
        num_worker_threads: download workers in each process.
        clear: remove its cached shards when its last reader on the node ends.
        cache_folder_path: by default `OBJDS_CACHE`, else the user's cache folder.
        index: fetch only the blocks that are read, into memory, and use no cache.
        columns: which attributes, in which order. By default all.
        as_dict: `False` makes a row a list.
        squeeze: `True` gives a `(1,)` attribute as 0-d.
        transform: a function of each row. Several rows then come as a list.
        decode: by attribute, an `ImageDecoder`, a function of bytes, or `False` for the bytes.
        on_error: "substitute" puts another row in the place of one that doesn't decode.
        seed_transforms: seed the global generators for each row's transform, and put them back afterwards.
        with_index: add each row's global index, last or as `dataset_sample_index`.
        version: an earlier version, or a tag. By default the latest.
        cache_limit: the most that the cache may hold, in bytes or as text such as "200GB".
        offline: use only what `objds pull` or a `clear=False` run cached.
        timeout, progress: as for `DataSaver`.
        allow_sources: prefixes that a linked dataset may read, beside the config's.

    Example:
        >>> reader = Reader(DataConfig.from_url("s3://bucket/digits"), index=True)
        >>> images = reader[[3, 14]]["image"]
    """

    def __getitem__(self, key: Any) -> Any:
        return self._rows(*self._taken(key))[0] if is_one_index(key) else self.take(key)

    def __iter__(self) -> Iterator[Any]:
        return map(getitem_of(self).whole, range(len(self)), repeat(Context()))

    def take(self, indices: Any, *, decode: bool = True) -> Any:
        """These rows as one batch, or with a `transform` as a list. `decode=False` leaves json and images bytes."""
        values, context = (self if decode else self._undecoded())._taken(indices)
        if self.transform is not None:
            return self._rows(values, context)
        return dict(zip(self._names, values, strict=True)) if self._as_dict else values

    def _only(self, names: Sequence[str]) -> Self:
        other = self.with_options(
            columns=[one for one in names if not (self._with_index and one == INDEX_NAME)]
        )
        other._as_dict = True
        return other

    def _taken(self, key: Any) -> tuple[list[Any], Context]:
        rows = self.view.global_rows(key)
        context = context_of(key, len(rows), self.seed_transforms, numpy_seed if self._draws else None)
        return self._values(self._read(rows), rows, context), context

    def _undecoded(self) -> Self:
        kept = (one.name for one in self.attributes if one.type in ("json", "image"))
        return self.with_options(decode=dict.fromkeys(kept, False))

    def _rows(self, values: list[Any], context: Context) -> list[Any]:
        rows: list[Any] = [
            [column[place] if isinstance(column, list) else column[place, ...] for column in values]
            for place in range(len(values[0]))
        ]
        if self._as_dict:
            rows = [dict(zip(self._names, row, strict=True)) for row in rows]
        return rows if (stage := self._stage) is None else stage.each(rows, context)
