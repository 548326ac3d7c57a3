"""What Reader and the PyTorch Dataset have in common: everything but the form of a row."""

import copy
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from objds.cache.folder import CacheFolder
from objds.config import DataConfig
from objds.config.data import require_config
from objds.config.location import path_text
from objds.config.options import byte_count, seconds, whole_number
from objds.config.sources import parse_prefixes
from objds.errors import ConfigError, RowIndexError, UnknownNameError
from objds.fetching.columns import Buffers, Plan
from objds.fetching.options import Options
from objds.fetching.storage import open_storage
from objds.format.arrays import Column, Ragged
from objds.format.logs import anchor_names
from objds.loading.stages.context import Context
from objds.loading.stages.decode import DecodeError, ragged_values
from objds.loading.stages.decoding import Decoders, Decoding, OnError
from objds.loading.stages.functions import Transforming, checked_function
from objds.schema import DataAttribute
from objds.sources.labels import labels_in
from objds.store import DEFAULT_TIMEOUT
from objds.views.classes import label_classes
from objds.views.constants import constants_of, log_sets_of
from objds.views.documents import lengths_of
from objds.views.indices import as_ids
from objds.views.logs import RowRange, anchors_in, logs_in, view_of_logs
from objds.views.splits import Split, split_view
from objds.views.view import View

if TYPE_CHECKING:
    from objds.summaries.page import Page

INDEX_NAME = "dataset_sample_index"


UNCHANGED: Any = ...


class Rows(Transforming):
    _DICT_BY_DEFAULT = True
    _SQUEEZE_BY_DEFAULT = False

    def __init__(
        self,
        config: DataConfig,
        num_worker_threads: int = 4,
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
            workers=whole_number("num_worker_threads", num_worker_threads, 1, 256),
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
        self._decoding = Decoding(decode, on_error, self.view.storage.snapshot.schema)
        self._with_index = with_index
        self._as_dict = self._DICT_BY_DEFAULT if as_dict is None else as_dict
        self._squeeze = self._SQUEEZE_BY_DEFAULT if squeeze is None else squeeze
        self._declared = list(dict.fromkeys([*declared, *stored]))
        self._choose(columns)

    def __len__(self) -> int:
        return len(self.view)

    @property
    def attributes(self) -> list[DataAttribute]:
        """The attributes that rows hold, in their order."""
        return list(self._plan.attributes)

    @property
    def version(self) -> int:
        """The version that it opened, and stays on."""
        return self.view.storage.snapshot.version

    def history(self) -> list[dict[str, Any]]:
        """One entry for each version up to this one, oldest first."""
        return copy.deepcopy(self.view.storage.snapshot.log)

    @property
    def stats(self) -> dict[str, float]:
        """What reading has cost so far, in this process and its loaders' workers."""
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
        return label_classes(self.view.storage, self._names)

    @property
    def logs(self) -> dict[str, RowRange]:
        """The global `(start, stop)` of each log that has a row here."""
        return logs_in(self.view)

    @property
    def log_sets(self) -> dict[str, list[str]]:
        """The named sets of logs that an import found, such as robomimic's, as far as they are here.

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

    def constants(self, log: str) -> dict[str, np.ndarray]:
        """The coordinates and constants of a log that came from `--log-per axis`, by their names in its file.

        Args:
            log: its name, as in `logs`.

        Example:
            >>> reader.constants("runs/3")["scalars/viscosity"]
        """
        self.logs[log]  # Refuses an unknown name.
        return constants_of(self.view.storage, log)

    @property
    def anchor_names(self) -> list[str]:
        """The names of the stored sets of anchors."""
        return anchor_names(self.view.storage.snapshot.tables)

    def anchors(self, name: str) -> np.ndarray:
        """The global rows of a stored set of anchors, as far as they are here."""
        return anchors_in(self.view, name)

    def prefetch(self) -> None:
        """Download and check every shard that holds these rows, and the dataset's files, now."""
        storage = self.view.storage
        if storage.options.index:
            raise ConfigError("prefetch() fills the cache, and index=True uses none.")
        storage.prefetch(self.view.grouped().shards.tolist())

    def row_ids(self, indices: Any = None) -> np.ndarray:
        """Numbers that stay with their rows through every edit and compaction, and are never used again.

        Args:
            indices: Only of these rows.

        Example:
            >>> suspects = reader.row_ids(losses > 3)
        """
        return self.view.storage.ids_of(self.view.global_rows(slice(None) if indices is None else indices))

    def indices_of(self, ids: Any, *, missing: int | None = None) -> np.ndarray:
        """The index here of the row with each id.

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
        if columns is not UNCHANGED:
            other._choose(columns)
        other._decoding = Decoding(
            self._decoding.given if decode is UNCHANGED else decode,
            self._decoding.on_error if on_error is UNCHANGED else on_error,
            self.view.storage.snapshot.schema,
        )
        return other

    def filter(
        self, predicate: Callable[[dict[str, Any]], Any], columns: Sequence[str] | None = None
    ) -> Self:
        """A view of the rows for which `predicate`, given NumPy columns of many rows, returns True.

        Args:
            predicate: gets a dict of columns, a part of the rows at a time, and returns a mask.
            columns: those that it reads. By default, this view's.

        Example:
            >>> threes = reader.filter(lambda rows: rows["label"] == 3, columns=["label"])
        """
        if not callable(predicate):
            raise ConfigError(
                f"filter takes a function of columns, not {predicate!r:.80}. For a mask use select."
            )
        plan = self._plan if columns is None else self._plan_for(columns)

        def kept(rows: np.ndarray, values: list[Any]) -> np.ndarray:
            batch = {
                one.name: ragged_values(column, one, rows) if isinstance(column, Ragged) else column
                for one, column in zip(plan.attributes, values, strict=True)
            }
            mask = np.asarray(predicate(batch))
            if mask.dtype != bool or mask.shape[:1] != rows.shape or mask.size != len(rows):
                raise ConfigError(
                    f"filter's predicate must return one bool for each of the {len(rows):,} rows it is given, and "
                    f"returned {mask.dtype} of shape {mask.shape}."
                )
            return rows.compress(mask.reshape(-1))

        return self._with_view(self.view.keeping(kept(*piece) for piece in self.view.scan(plan)))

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
            train_ratio, val_ratio: their shares. The rest is for testing.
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
        labels = None if stratify is None else labels_in(self.view, stratify, self._plan_for)
        views = split_view(self.view, train_ratio, val_ratio, shuffle, seed, by, labels, bool(stable))
        return Split(*(None if view is None else self._with_view(view) for view in views))

    def lengths(self, name: str) -> np.ndarray:
        """Each row's size along the first dimension that varies, or in bytes. Fetches no values."""
        attribute = self._varying("lengths()", name)
        lengths = (lengths_of(self.view, attribute, rows) for rows in self.view.chunks())
        return np.concatenate([np.empty(0, np.int64), *lengths])

    def describe(
        self, *, sample: int | None = None, seed: int = 0, channel_axis: int | None = None
    ) -> dict[str, Any]:
        """Figures about each attribute's values, from one pass in bounded memory.

        Args:
            sample: Read only so many random rows.
            seed: Chooses them.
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
            seed: Chooses both.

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
        where = self.view.storage.store.url()
        return f"<{type(self).__name__} of {where!r}, version {self.version}: {len(self):,} rows of {self._names}>"

    def _read(self, rows: np.ndarray, out: Buffers = None) -> list[Column]:
        return self._finished(self.view.storage.read(self._plan, rows, out), rows)

    @property
    def _outputs(self) -> list[DataAttribute]:
        outputs = list(map(self._decoding.decoded, self.attributes))
        for place in self._squeezed:
            outputs[place] = replace(outputs[place], shape=())
        return outputs + [DataAttribute(INDEX_NAME, "int64")] * bool(self._with_index)

    @property
    def _forms(self) -> dict[str, str]:
        """What the sources of a mix must agree on."""
        stored = {one.name: one for one in self._plan.attributes if one.varies}
        return {
            one.name: repr(one)
            + (f" from {stored[one.name].type}" if stored.get(one.name, one) != one else "")
            for one in self._outputs
        }

    @property
    def _decodes(self) -> bool:
        """Whether there is decoding that threads would share."""
        return self._decoding.is_heavy(self._plan.attributes)

    @property
    def _draws(self) -> bool:
        """Whether reading a row needs its key."""
        return self._transform_draws or self._decoding.draws(self._plan.attributes)

    def _values(self, columns: list[Column], rows: np.ndarray, context: Context) -> list[Any]:
        """Decodes the columns of global rows to NumPy arrays, and lists where the rows differ in size."""
        return self._decoded(self._decoding.values, columns, rows, context)

    def _decoded(
        self,
        convert: Callable[[Ragged, DataAttribute, np.ndarray, Context], Any],
        columns: list[Column],
        rows: np.ndarray,
        context: Context,
    ) -> list[Any]:
        """Converts the variable-length columns. Where that fails, other rows may take a row's place in all."""

        def converted(columns: list[Any], rows: np.ndarray) -> list[Any]:
            for place, attribute in enumerate(self._plan.attributes):
                if attribute.varies:
                    columns[place] = convert(columns[place], attribute, rows, context)
            return columns

        try:
            return converted(columns, rows)
        except DecodeError as error:
            return self._decoding.recovered(
                error, lambda rows: converted(self._read(rows), rows), rows, self.view
            )

    def _finished(self, columns: list[Any], rows: np.ndarray) -> list[Column]:
        """The columns of global rows, squeezed and with their indices if asked for."""
        for place in self._squeezed:
            columns[place] = columns[place].reshape(-1)
        if self._with_index:
            columns.append(rows.copy())
        return columns

    def _varying(self, user: str, name: str) -> DataAttribute:
        (attribute,) = self._plan_for([name]).attributes
        if not attribute.varies:
            raise ConfigError(f"{user} is for variable-length attributes, and {attribute!r} is fixed.")
        return attribute

    def _with_view(self, view: View) -> Self:
        other = copy.copy(self)
        other.view = view
        return other

    def _choose(self, columns: Sequence[str] | None) -> None:
        self._plan = self._plan_for(self._declared if columns is None else columns)
        self.view.storage.shards.want(self._plan.attributes)
        self._names = [attribute.name for attribute in self._plan.attributes]
        if self._with_index and INDEX_NAME in self._names:
            raise ConfigError(
                f"with_index=True adds {INDEX_NAME!r}, and the dataset has an attribute of that name."
            )
        self._names += [INDEX_NAME] * bool(self._with_index)
        self._squeezed = [
            place for place, one in enumerate(self._plan.attributes) if self._squeeze and one.shape == (1,)
        ]

    def _plan_for(self, names: Sequence[str] | None) -> Plan:
        storage = self.view.storage
        stored = {attribute.name: attribute for attribute in storage.snapshot.schema}
        # A set's order differs between processes, so ranks would get different columns in one place.
        if names is not None and (isinstance(names, set | frozenset) or not isinstance(names, Iterable)):
            raise ConfigError(f"columns is a list of names, not {names!r:.80}.")
        names = list(stored) if names is None else [names] if isinstance(names, str) else list(names)
        if unknown := [name for name in names if not isinstance(name, str) or name not in stored]:
            raise UnknownNameError(
                f"{storage.store.url()} has no attribute {unknown[0]!r}, only {list(stored)}."
            )
        if len(set(names)) < len(names) or (stored and not names):
            raise ConfigError(f"columns must name at least one attribute, and each only once, not {names}.")
        return Plan(storage.shards, [stored[name] for name in names])
