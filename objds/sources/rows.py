"""Rows: a version of a dataset, or a view of one, as a source."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from objds.cache.folder import CacheFolder
from objds.config import DataConfig
from objds.config.data import require_config
from objds.config.location import path_text
from objds.config.options import byte_count, seconds
from objds.config.sources import parse_prefixes
from objds.errors import ConfigError, RowIndexError, UnknownNameError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.options import Options
from objds.fetching.storage import open_storage
from objds.format.arrays import Column
from objds.format.logs import anchor_names
from objds.loading.columns import decoded
from objds.loading.stages.context import Context
from objds.loading.stages.decode import DecodeError
from objds.loading.stages.decoders import StoredColumn
from objds.loading.stages.decoding import Decoders, Decoding, OnError
from objds.loading.stages.functions import checked_function
from objds.names import chosen
from objds.schema import DataAttribute
from objds.sources.base import DatasetSource
from objds.sources.predicates import rows_where
from objds.store import DEFAULT_TIMEOUT
from objds.store.transfers import checked_workers
from objds.views.classes import classes_by_attribute, label_of
from objds.views.constants import constants_of, log_sets_of
from objds.views.coordinates import coordinates_of, dimensions_of, static_fields_of, view_between
from objds.views.documents import lengths_of
from objds.views.frames import completed
from objds.views.indices import as_ids
from objds.views.labels import attribute_of, labels_in
from objds.views.logs import RowRange, anchors_in, logs_in, view_of_logs
from objds.views.splits import Split, split_view
from objds.views.view import View

if TYPE_CHECKING:
    from objds.summaries.page import Page

INDEX_NAME = "dataset_sample_index"


UNCHANGED: Any = ...


class Rows(DatasetSource):
    view: View
    _DICT_BY_DEFAULT = True
    _SQUEEZE_BY_DEFAULT = False

    def __init__(
        self,
        config: DataConfig,
        num_worker_threads: int | None = None,
        clear: bool = True,
        cache_folder_path: str | os.PathLike[str] | None = None,
        index: bool = False,
        *,
        columns: Sequence[str] | None = None,
        as_dict: bool | None = None,
        squeeze: bool | None = None,
        transform: Callable[..., Any] | None = None,
        decode: Decoders | None = None,
        on_error: OnError = "raise",
        seed_transforms: bool = False,
        with_index: bool = False,
        version: int | str | None = None,
        cache_limit: int | str | None = None,
        offline: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
        progress: bool | None = None,
        allow_sources: Any = None,
    ) -> None:
        self.transform = checked_function("transform", transform, "one row")
        options = Options(
            index=bool(index),
            offline=bool(offline),
            workers=checked_workers(num_worker_threads),
            timeout=seconds("timeout", timeout),
            progress=progress,
            cache=CacheFolder(
                cache_folder_path and path_text("cache_folder_path", cache_folder_path), timeout
            ),
            cache_limit=None if cache_limit is None else byte_count("cache_limit", cache_limit),
            clear=bool(clear),
        )
        if allow_sources is not None:
            require_config(config)
            config = config.replace(allow_sources=[*config.allow_sources, *parse_prefixes(allow_sources)])
        self.config, self.seed_transforms = config, bool(seed_transforms)
        self.view = View(open_storage(config, version, options))
        stored = dict.fromkeys(attribute.name for attribute in self.view.storage.snapshot.schema)
        declared = [one.name for one in config.attributes or () if one.name in stored]
        self.decoding = Decoding(decode, on_error, self.view.storage.snapshot.schema)
        self.with_index = bool(with_index)
        self.as_dict = self._DICT_BY_DEFAULT if as_dict is None else as_dict
        self._squeeze = self._SQUEEZE_BY_DEFAULT if squeeze is None else squeeze
        self._declared = list(dict.fromkeys([*declared, *stored]))
        self.choose_columns(columns)

    @property
    def attributes(self) -> list[DataAttribute]:
        """The attributes that rows hold, in their order."""
        return list(self._plan.attributes)

    @property
    def version(self) -> int:
        """The version of the dataset that was opened. Later writes don't change it."""
        return self.view.storage.snapshot.version

    def history(self) -> list[dict[str, Any]]:
        """One entry for each version up to this one, oldest first."""
        return copy.deepcopy(self.view.storage.snapshot.log)

    @property
    def stats(self) -> dict[str, float]:
        """Counters of requests, bytes and cache use so far, in this process and its loaders' workers."""
        return self.view.storage.stats.to_dict()

    @property
    def get_filetype_list(self) -> list[str]:
        """The names of the files that are kept with the dataset."""
        return list(self.view.storage.snapshot.files)

    def get_filetype_from_key(self, filename: str) -> str:
        """The path of a checked copy of a file, in the cache."""
        storage = self.view.storage
        if filename not in storage.snapshot.files:
            raise UnknownNameError(
                f"{storage.store.url()} has no file {filename!r}, only {self.get_filetype_list}."
            )
        return storage.file_path(storage.snapshot.files[filename])

    @property
    def classes(self) -> list[str]:
        """The name of each label, from the dataset's `classes.json`. Empty if there are none.

        Example:
            >>> reader.classes[reader[0]["label"]]
        """
        return label_of(classes_by_attribute(self.view.storage), self.column_names)

    @property
    def logs(self) -> dict[str, RowRange]:
        """The global `(start, stop)` of each log that has a row in this view."""
        return logs_in(self.view)

    @property
    def log_sets(self) -> dict[str, list[str]]:
        """The named sets of logs that an import found, such as robomimic's, limited to the logs in this view.

        Example:
            >>> validation = reader.select_logs(reader.log_sets["valid"])
        """
        logs = self.logs
        return {
            name: [log for log in some if log in logs]
            for name, some in log_sets_of(self.view.storage).items()
        }

    def select_logs(self, names: Iterable[str]) -> Self:
        """A view of the rows of these logs, in stored order.

        Args:
            names: one log's name, or several.

        Example:
            >>> train = reader.select_logs(reader.log_sets["train"])
        """
        return self._with_view(view_of_logs(self.view, [names] if isinstance(names, str) else names))

    def constants(self, log: str | None = None) -> dict[str, np.ndarray]:
        """The static fields that an import found, by their names in its files.

        Args:
            log: for the coordinates and constants of a log that came from `--log-per axis`, its name.

        Example:
            >>> reader.constants()["land_sea_mask"], reader.constants("runs/3")["scalars/viscosity"]
        """
        if log is None:
            return static_fields_of(self.view.storage)
        self.logs[log]  # Refuses an unknown name.
        return constants_of(self.view.storage, log)

    @property
    def coords(self) -> Mapping[str, np.ndarray]:
        """The coordinates of a row's dimensions, and these rows' times as datetime64 if their calendar is NumPy's.

        Example:
            >>> weights = np.cos(np.radians(reader.coords["lat"]))
        """
        return coordinates_of(self.view)

    @property
    def dims(self) -> dict[str, tuple[str | None, ...]]:
        """For each stored attribute the names of a row's dimensions, with None where its source gave none."""
        return dimensions_of(self.view.storage)

    def between(self, first: Any, last: Any, *, by: str | None = None) -> Self:
        """A view of the rows whose times lie from the start of `first` to the end of `last`.

        Args:
            first, last: dates in the times' own calendar, as text of any precision or as objects. None is no bound.
            by: the attribute of times, where there are several.

        Example:
            >>> winter = reader.between("2019-12", "2020-02")
        """
        return self._with_view(view_between(self.view, first, last, by))

    @property
    def anchor_names(self) -> list[str]:
        """The names of the stored sets of anchors."""
        return anchor_names(self.view.storage.snapshot.tables)

    def anchors(self, name: str) -> np.ndarray:
        """The global rows of a stored set of anchors, limited to those in this view."""
        return anchors_in(self.view, name)

    def prefetch(self) -> None:
        """Download and check every shard that holds these rows, and the dataset's files, now."""
        storage = self.view.storage
        if storage.options.index:
            raise ConfigError("prefetch() fills the cache, and index=True uses none.")
        storage.prefetch(self.view.grouped().shards, self._plan.attributes)

    def row_ids(self, indices: Any = None) -> np.ndarray:
        """Numbers that stay with their rows through every edit and compaction, and are never used again.

        Args:
            indices: The rows to give ids for. By default all.

        Example:
            >>> suspects = reader.row_ids(losses > 3)
        """
        return self.view.storage.ids_of(self.view.global_rows(slice(None) if indices is None else indices))

    def indices_of(self, ids: Any, *, missing: int | None = None) -> np.ndarray:
        """The index in this view of the row with each id.

        Args:
            ids: As `row_ids` gave them, in any version.
            missing: What to give for a row that is deleted or not in this view, instead of an error.

        Example:
            >>> later.take(later.indices_of(suspects))
        """
        wanted = as_ids(ids)
        indices = self.view.indices_of(self.view.storage.rows_of(wanted))
        if missing is None and (indices < 0).any():
            raise RowIndexError(
                f"No row of {self!r} has the id {wanted[indices.argmin()]}; it may have been deleted. Pass "
                "missing=-1 to go on."
            )
        return indices if missing is None else np.where(indices < 0, missing, indices)

    def select(self, indices: Any) -> Self:
        """A view of these rows, in this order."""
        return self._with_view(self.view.select(indices))

    def with_options(
        self,
        *,
        transform: Callable[..., Any] | None = UNCHANGED,
        decode: Decoders | None = UNCHANGED,
        columns: Sequence[str] | None = UNCHANGED,
        on_error: OnError = UNCHANGED,
        seed_transforms: bool = UNCHANGED,
    ) -> Self:
        """A view of the same rows that reads them another way.

        Args:
            transform, decode, columns, on_error, seed_transforms: as when opening. Each replaces this view's
                own, whole; `None` goes back to the default.

        Returns:
            The new view, which shares this one's cache and `stats`.

        Example:
            >>> train = train.with_options(decode={"image": ImageDecoder(224, crop="random", flip=True)})
            >>> val = val.with_options(decode={"image": ImageDecoder(224, crop="center")})
        """
        other = copy.copy(self)
        if transform is not UNCHANGED:
            other.transform = checked_function("transform", transform, "one row")
        if seed_transforms is not UNCHANGED:
            other.seed_transforms = bool(seed_transforms)
        other.decoding = Decoding(
            self.decoding.given if decode is UNCHANGED else decode,
            self.decoding.on_error if on_error is UNCHANGED else on_error,
            self.view.storage.snapshot.schema,
        )
        other.choose_columns([one.name for one in self.attributes] if columns is UNCHANGED else columns)
        return other

    def filter(
        self, predicate: Callable[[dict[str, Any]], Any], columns: Sequence[str] | None = None
    ) -> Self:
        """A view of the rows for which `predicate`, given NumPy columns of many rows, returns True.

        Args:
            predicate: gets a dict of columns, a part of the rows at a time, and returns a mask. Each column is an
                array, of objects where rows differ in size, so it compares row by row.
            columns: the attributes that the predicate reads. By default, this view's.

        Example:
            >>> threes = reader.filter(lambda rows: rows["label"] == 3, columns=["label"])
        """
        if not callable(predicate):
            raise ConfigError(
                f"filter takes a function of columns, not {predicate!r:.80}. For a mask use select."
            )
        plan = self._plan if columns is None else self.plan_for(columns)
        return self._with_view(self.view.keeping(rows_where(predicate, self.view, plan)))

    def split(
        self,
        train_ratio: float = 0.7,
        val_ratio: float = 0.1,
        shuffle: bool = False,
        seed: int = 0,
        *,
        by: Literal["row", "log"] = "row",
        stratify: Any = None,
        stable: bool = False,
    ) -> Split[Self]:
        """Views `(train, val, test)`; an empty one is None.

        Args:
            train_ratio, val_ratio: the fractions for training and validation. The rest is for testing.
            shuffle, seed: take the rows, or the logs, in a random order.
            by: with "log" the ratios count whole logs.
            stratify: an attribute's name, or a label for each row. Every class is then cut in these ratios.
            stable: choose each row's side by a hash of its id and the seed, or each log's by its name, so that it
                stays there through appends and edits. The ratios then hold on average.

        Example:
            >>> train, val, test = reader.split(0.8, 0.1, shuffle=True, stratify="label")
        """
        if stable and stratify is not None:
            raise ConfigError(
                "stable=True places each row by itself, and stratify by the others of its class. Choose one."
            )
        labels = None if stratify is None else labels_in(self.view, stratify, "stratify")
        views = split_view(self.view, train_ratio, val_ratio, shuffle, seed, by, labels, bool(stable))
        return Split(*(None if view is None else self._with_view(view) for view in views))

    def lengths(self, name: str) -> np.ndarray:
        """Each row's size along the first dimension that varies; seconds for audio, else bytes. Fetches no values."""
        attribute = attribute_of(self.view.storage, name)
        if not attribute.varies:
            raise ConfigError(f"lengths() is for variable-length attributes, and {attribute!r} is fixed.")
        lengths = (lengths_of(self.view.storage, attribute, rows) for rows in self.view.chunks())
        return np.concatenate([np.empty(0, np.int64), *lengths])

    def describe(
        self, *, sample: int | None = None, seed: int = 0, channel_axis: int | None = None
    ) -> dict[str, Any]:
        """Statistics of each attribute's values, from one pass in bounded memory.

        Args:
            sample: Read only this number of rows, chosen at random.
            seed: The seed of that choice.
            channel_axis: Also give figures for each channel along this axis of a row.

        Returns:
            `rows`, `rows_read`, and under `attributes` each one's figures, lengths and class counts.

        Example:
            >>> reader.describe(channel_axis=-1)["attributes"]["image"]["channels"][0]["mean"]
        """
        from objds.summaries.description import describe_rows

        return describe_rows(self.view, self.attributes, sample, seed, channel_axis)

    def show(self, rows: int | None = None, *, sample: int | None = None, seed: int = 0) -> "Page":
        """A page with the attributes, plots of their values, and some random rows.

        Args:
            rows: How many to show; by default 48, or fewer if they are large.
            sample: How many the plots are made from; by default as many as take seconds.
            seed: The seed that chooses the rows and the sample.

        Returns:
            The page, which a notebook displays.

        Example:
            >>> reader.show().save("page.html")
        """
        from objds.summaries.page import page_of

        return page_of(self.view, self.attributes, rows, sample, seed)

    def close(self) -> None:
        """End this reader and its views. Dropping them, or the end of the process, does the same."""
        self.view.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        where, names = self.view.storage.store.url(), self.column_names
        return f"<{type(self).__name__} of {where!r}, version {self.version}: {len(self):,} rows of {names}>"

    def gather(self, items: np.ndarray, context: Context) -> tuple[np.ndarray, list[Column]]:
        rows, plan, out = self.view.global_rows(items), self._plan, None
        if context.buffers is not None and not plan.varies:
            out = [context.empty(entries, (entries.width * len(rows),)) for entries in plan.entries]
        return rows, self._read(rows, out, context.planned)

    def assemble(self, gathered: tuple[np.ndarray, list[Column]], context: Context) -> list[Any]:
        try:
            return self._columns(*gathered, context)
        except DecodeError as error:

            def read(rows: np.ndarray) -> list[Any]:
                return self._columns(rows, self._read(rows), context)

            return self.decoding.recovered(error, read, gathered[0], self.view)

    def narrowed_to(self, names: Sequence[str]) -> Self:
        stored = [one for one in names if not (self.with_index and one == INDEX_NAME)]
        other = self.with_options(columns=stored)
        other.as_dict = True
        return other

    @property
    def needs_keys(self) -> bool:
        return self._transform_draws or self.decoding.draws(self._plan.attributes)

    def plan_for(self, names: Sequence[str] | None) -> Plan:
        storage = self.view.storage
        stored = {attribute.name: attribute for attribute in storage.snapshot.schema}
        # A set's order differs between processes, so ranks would get different columns in one place.
        if names is not None and (isinstance(names, set | frozenset) or not isinstance(names, Iterable)):
            raise ConfigError(f"columns is a list of names, not {names!r:.80}.")
        names = list(stored) if names is None else [names] if isinstance(names, str) else list(names)
        found = chosen("columns", names, stored)
        if len(set(names)) < len(names) or (stored and not names):
            raise ConfigError(f"columns must name at least one attribute, and each only once, not {names}.")
        return Plan(storage.shards, [stored[name] for name in found])

    def _read(self, rows: np.ndarray, out: Buffers = None, planned: bool = False) -> list[Any]:
        storage, plan = self.view.storage, self._plan
        columns = storage.read(plan, rows, out, planned)
        return completed(storage, plan, rows, columns) if plan.varies else columns

    def _columns(self, rows: np.ndarray, columns: list[Any], context: Context) -> list[Any]:
        if self._decoded:
            columns, shared = list(columns), dict[str, Any]()
            for place in self._decoded:
                stored = StoredColumn(columns[place], rows, context, shared)
                columns[place] = decoded(self.decoding, self._plan.attributes[place], stored)
        for place in self._squeezed:
            columns[place] = columns[place].reshape(-1)
        return [*columns, rows.copy()] if self.with_index else columns

    def _stored_attributes(self) -> Sequence[DataAttribute]:
        return self._plan.attributes

    def _with_view(self, view: View) -> Self:
        other: Self = copy.copy(self)
        other.view, other._plan = view, self._plan.within(view if view.is_sparse else None)
        return other

    def choose_columns(self, columns: Sequence[str] | None) -> None:
        """Set the columns, and derive the read plan and the outputs from them and their decoders."""
        plan = self.plan_for(self._declared if columns is None else columns)
        self._plan = plan.within(self.view if self.view.is_sparse else None)
        attributes = self._plan.attributes
        if self.with_index and any(one.name == INDEX_NAME for one in attributes):
            raise ConfigError(
                f"with_index=True adds {INDEX_NAME!r}, and the dataset has an attribute of that name."
            )
        self._squeezed = [
            place for place, one in enumerate(attributes) if self._squeeze and one.shape == (1,)
        ]
        outputs = self.decoding.outputs(attributes)
        self._decoded = self.decoding.order_of(attributes)
        for place in self._squeezed:
            outputs[place] = replace(outputs[place], shape=())
        self.set_outputs(outputs + [DataAttribute(INDEX_NAME, "int64")] * self.with_index)
        self.decodes = self.decoding.is_heavy(attributes)
        self.has_decoders = any(map(callable, self.decoding.given.values()))


def require_stored_rows(dataset: Any, made: str, advice: str) -> None:
    """Refuse a dataset that changes its rows, since windows and packs read stored rows. `made` begins the message."""
    if not isinstance(dataset, Rows):
        raise ConfigError(
            f"{made} from a Dataset, a Reader or a view of one, not a {type(dataset).__name__}."
        )
    if dataset.changes_rows:
        raise ConfigError(
            f"This dataset changes each row, by a transform or its own __getitem__. {made} from the stored rows: "
            f"open it plainly, and {advice}."
        )
