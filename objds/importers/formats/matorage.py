"""Datasets written by matorage, in a bucket or a folder."""

import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from objds.errors import ConfigError, DataError, NotFoundError, SchemaError
from objds.importers.files.places import Place, SourceFile, absolute, entries_if_visible
from objds.importers.formats.hdf5.files import open_hdf5, require_readable
from objds.importers.surveying.batches import RawBatch, even_reads
from objds.importers.surveying.survey import Part, Survey, Unreadable, reading, row_bytes
from objds.schema import DataAttribute, Schema, parse_schema
from objds.store import Bytes, FolderStore, Store

_METADATA = "metadata"
_MAX_METADATA_BYTES = 2**28


def is_matorage(folder: Place) -> bool:
    """Its shards must never be taken for plain HDF5 files, even if its metadata is damaged."""
    if not folder.is_dir():
        return False
    if re.fullmatch("dataset[0-9a-f]{32}", re.split(r"[/\\]", str(absolute(folder)))[-1]):
        return True
    names = [entry.name for entry in entries_if_visible(folder)]
    if _METADATA not in names or not any(name.endswith(".h5") for name in names):
        return False
    return any(
        re.fullmatch(r"[0-9a-f]{16}\.json", entry.name) for entry in entries_if_visible(folder / _METADATA)
    )


def survey_matorage(folders: Sequence[SourceFile], survey: Survey) -> None:
    if survey.options.split:
        raise ConfigError("--split is not for matorage, where each split is a dataset of its own.")
    for place in (folder.path for folder in folders):
        _add_dataset(FolderStore(place) if isinstance(place, Path) else place.store.child(place.key), survey)


def _add_dataset(store: Store, survey: Survey) -> None:
    keys = [
        info.key for info in store.objects(_METADATA) if info.key.endswith(".json") and "/." not in info.key
    ]
    if not keys:
        raise NotFoundError(
            f"{store.url()} has no {_METADATA}/*.json, so it is no matorage dataset. Name the bucket or "
            "folder of one dataset: matorage calls it 'dataset' followed by 32 hex digits."
        )
    listed: set[str] = set()
    for key in keys:
        with reading(store.url(key)):
            try:
                _add_writer(store, key, listed, survey)
            except SchemaError as error:
                raise SchemaError(f"{store.url(key)}: {error}") from None
    for info in store.objects(""):
        if info.key not in listed:  # mostly the shards of savers that never disconnected
            survey.skipped.append(store.url(info.key))


def _add_writer(store: Store, key: str, listed: set[str], survey: Survey) -> None:
    """Each saver that disconnected left one metadata file."""
    metadata = json.loads(store.get(key, _MAX_METADATA_BYTES))
    if absent := [name for name in ("dataset_name", "attributes", "indexer") if name not in metadata]:
        raise DataError(f"{store.url(key)} lacks {absent}, so it is not the metadata of a matorage dataset.")
    described = {name: metadata.get(name) for name in ("dataset_name", "additional", "compressor")}
    survey.metadata[store.url()] = described
    survey.note(
        "In matorage it had " + ", ".join(f"{name}={value!r}" for name, value in described.items()) + "."
    )
    schema = tuple(
        one
        for one in parse_schema(list(map(_attribute, metadata["attributes"])))
        if survey.options.wants(one.name)
    )
    survey.parts.append(Part(store.url(key), schema, 0, 0, lambda: iter(())))
    for _, shard in sorted(metadata["indexer"].items(), key=lambda item: int(item[0])):
        name, rows = shard["name"], shard["length"]
        if type(rows) is not int or rows < 0:
            raise ValueError(f"{rows!r:.40} is no length")
        if name in listed:
            survey.note("Savers that shared a config listed some shards twice. Each is imported once.")
            continue
        listed.add(name)
        read = partial(_read_shard, store, name, schema, rows)
        survey.parts.append(Part(store.url(name), schema, rows, (row_bytes(schema) or 0) * rows, read))
    for name in metadata.get("filetype", ()):
        if name not in listed and name not in survey.options.skip:
            survey.add_file(name, store.url(), partial(_contents, store, name))
        listed.add(name)


def _attribute(entry: dict[str, Any]) -> DataAttribute:
    itemsize = entry.get("itemsize", 0) if entry["type"] == "string" else 0
    return DataAttribute(entry["name"], entry["type"], entry["shape"], itemsize)


def _contents(store: Store, key: str) -> Iterable[Bytes]:
    if (info := store.stat(key)) is None:
        raise NotFoundError(f"{store.url(key)} is listed in the metadata, but is missing. Restore it.")
    return store.stream(key, info.size)


@contextmanager
def _on_disk(store: Store, key: str) -> Iterator[Path]:
    contents = _contents(store, key)
    if path := store.local_path(key):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="objds-") as folder:
        with open(path := Path(folder, "shard.h5"), "wb") as file:
            file.writelines(contents)
        yield path


def _read_shard(store: Store, key: str, schema: Schema, rows: int) -> Iterator[RawBatch]:
    with _on_disk(store, key) as path, open_hdf5(path, store.url(key)) as file:
        datasets = {}
        for attribute in schema:
            try:
                datasets[attribute] = _checked_dataset(file, attribute, rows)
            except Unreadable as problem:
                raise DataError(f"{store.url(key)}: {attribute.name!r} {problem}.") from None

        def batch(start: int, stop: int) -> RawBatch:
            # matorage flattens each row.
            return {one.name: data[start:stop].reshape(-1, *one.shape) for one, data in datasets.items()}

        yield from even_reads(batch, rows, row_bytes(schema) or 1, 1)


def _checked_dataset(file: Any, attribute: DataAttribute, rows: int) -> Any:
    if not isinstance(file.get(attribute.name, getlink=True), h5py.HardLink):
        raise Unreadable("is in the metadata, but not in this shard")
    dataset = file[attribute.name]
    expected = (rows, math.prod(filter(None, attribute.shape)))
    if dataset.shape != expected:
        raise Unreadable(f"has the shape {dataset.shape}, but the metadata says {expected}")
    require_readable(dataset)
    return dataset
