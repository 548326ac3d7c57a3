"""Reader: rows as NumPy arrays, without torch."""

from typing import Any

from objds.errors import import_extra
from objds.sources.rows import Rows


class Reader(Rows):
    """A version of a dataset. An index gives a dict of arrays; a slice or a list of indices, a batch of them.

    Args:
        config: the dataset.
        num_worker_threads: downloads at a time in each process. By default as many as help.
        clear: remove its cached shards when its last reader on the node ends.
        cache_folder_path: by default `OBJDS_CACHE`, else the user's cache folder.
        index: fetch only the blocks that are read, into memory, and use no cache.
        columns: which attributes, in which order. By default all.
        as_dict: `False` makes a row a list.
        squeeze: `True` gives a `(1,)` attribute as 0-d.
        transform: a function of each row. Several rows then come as a list.
        decode: by attribute, an `ImageDecoder`, a function of bytes, "dense" for sparse rows, or `False` for the bytes.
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

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """The stored values as an Arrow stream, for DuckDB, Polars and pyarrow."""
        import_extra("pyarrow", "parquet", "An Arrow stream")
        from objds.sources.arrow import arrow_stream

        return arrow_stream(self, self.with_index).__arrow_c_stream__(requested_schema)

    def take(self, indices: Any, *, decode: bool = True) -> Any:
        """These rows as one batch, or with a `transform` as a list. `decode=False` leaves json and media as bytes."""
        reader = self
        if not decode:
            kept = (one.name for one in self.attributes if one.datatype.is_blob and not one.datatype.is_label)
            reader = self.with_options(decode=dict.fromkeys(kept, False))
        return reader.items_as_given(*reader.items_at(indices))
