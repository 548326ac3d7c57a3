"""A run's checkpoints for the commands: what they need, their description, and safetensors files."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from objds.errors import ConfigError, DataError, IntegrityError, NotFoundError
from objds.format import keys
from objds.format.checkpoints import trees
from objds.format.checkpoints.chunks import by_object, fetch_chunks
from objds.format.checkpoints.joining import Joined
from objds.format.checkpoints.manifest import Chunk, Manifest, StoredTensor, read_manifest
from objds.format.checkpoints.series import Saved, Series, kept
from objds.format.commit import Commit
from objds.format.entries import StoredFile
from objds.format.history import History
from objds.store import Store
from objds.store.new_file import new_file

_SAFETENSORS_DTYPES = {
    "bool": "BOOL",
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}


def needed_objects(store: Store, commits: Sequence[Commit], oldest: int) -> dict[str, tuple[Any, Commit]]:
    """As `inventory.needed_objects`. A manifest that can't be read stands alone, for the caller to fail on."""
    by_attempt = {commit.change.attempt: commit for commit in commits}
    needed: dict[str, tuple[StoredFile, Commit]] = {}
    for saved in kept(store, commits, oldest):
        needed[saved.file.key] = saved.file, saved.commit
        with suppress(IntegrityError):
            for pack in read_manifest(store, saved.file).objects:
                needed[pack.key] = pack.file, by_attempt.get(keys.attempt_of(pack.key), saved.commit)
    return needed


def overview(history: History) -> dict[str, Any]:
    """A run's summary for `objds ls`, which reads no manifest."""
    size = sum(one.size for one in history.store.objects(keys.FILES))
    return {"steps": [saved.step for saved in Series(history).kept()], "size": size}


def describe_run(history: History, name: str | None) -> dict[str, Any]:
    """All checkpoints in brief, and one in full: that of this name, or the last saved."""
    series = Series(history)
    series.update()

    def describe() -> dict[str, Any]:
        saved = series.pick(name)
        listed = [_brief(one) for one in series.kept()]
        return {"checkpoints": listed, "checkpoint": saved and _describe_checkpoint(history.store, saved)}

    return series.despite_freeing(describe)


def _describe_checkpoint(store: Store, saved: Saved) -> dict[str, Any]:
    manifest = read_manifest(store, saved.file)
    state = Joined(manifest).tree
    tensors = {name: manifest.tensors[node["tensor"]] for name, node in trees.tensors_in(state)}
    attempt = saved.commit.change.attempt
    uploaded = [pack.file.size for pack in manifest.objects if keys.attempt_of(pack.key) == attempt]
    return {
        **_brief(saved),
        "world_size": len(manifest.ranks),
        "uploaded": saved.file.size + sum(uploaded),
        "entries": [str(key) for key, _ in trees.children(state)],
        "datasets": trees.datasets_in(state),
        "tensors": {
            name: {"dtype": one.dtype, "shape": list(one.shape), "size": one.size}
            for name, one in tensors.items()
        },
    }


def _brief(saved: Saved) -> dict[str, Any]:
    return {"name": saved.name, "step": saved.step, "time": saved.commit.time}


def export_checkpoint(
    history: History, path: str, name: str | None, only: str | None, overwrite: bool
) -> tuple[Saved, int]:
    """Write a checkpoint's tensors, or `only` those below one name. Returns the checkpoint and their number."""
    if not path.lower().endswith(".safetensors"):
        raise ConfigError(f"A checkpoint is exported to a file that ends in .safetensors, not to {path!r}.")
    store = history.store
    with new_file(path, overwrite) as temporary, Series(history).holding(name) as saved:
        if saved is None:
            raise NotFoundError(f"{store.url()} has no checkpoint left.")
        manifest = read_manifest(store, saved.file)
        part = Joined(manifest).part(only, f"Checkpoint {saved.name} of {store.url()}")
        tensors = _exportable(manifest, part, only)
        header, starts = _header(tensors, saved.step)
        with open(temporary, "wb") as file:
            file.write(header)
            size = len(header) + sum(tensor.size for tensor in tensors.values())
            # A full disk is then an error here, and no SIGBUS in the map.
            for done in range(len(header), size, 2**24):
                file.write(bytes(min(2**24, size - done)))
        _fill(store, manifest, temporary, [(len(header) + starts[key], one) for key, one in tensors.items()])
    return saved, len(tensors)


def _exportable(manifest: Manifest, part: trees.Node, only: str | None) -> dict[str, StoredTensor]:
    """The tensors to export, widest dtype first, which keeps each aligned."""
    tensors: dict[str, StoredTensor] = {}
    for name, node in trees.walk(part):
        name = name or str(only)
        if trees.is_tagged(node, "sparse") or trees.is_tagged(node, "quantized"):
            raise DataError(f"safetensors can't hold {name!r}, which is {next(iter(node))}. Use --only.")
        if trees.is_tagged(node, "tensor"):
            tensor = manifest.tensors[node["tensor"]]
            if tensor.dtype not in _SAFETENSORS_DTYPES:
                raise DataError(f"safetensors has no {tensor.dtype}, the type of {name!r}. Use --only.")
            if name in tensors or name == "__metadata__":
                raise DataError(f"Two things in the file would be named {name!r}. Use --only.")
            tensors[name] = tensor
    if not tensors:
        raise DataError(f"{repr(only) if only else 'The checkpoint'} holds no tensor.")
    return dict(sorted(tensors.items(), key=lambda pair: -pair[1].itemsize))


def _header(tensors: dict[str, StoredTensor], step: int) -> tuple[bytes, dict[str, int]]:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", "step": str(step)}}
    starts, end = {}, 0
    for name, tensor in tensors.items():
        starts[name], end = end, end + tensor.size
        dtype = _SAFETENSORS_DTYPES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


def _fill(
    store: Store, manifest: Manifest, path: os.PathLike[str], tensors: list[tuple[int, StoredTensor]]
) -> None:
    wanted: dict[str, list[tuple[int, StoredTensor, Chunk]]] = {}
    for start, tensor in tensors:
        for chunk in tensor.chunks:
            wanted.setdefault(chunk.digest, []).append((start, tensor, chunk))
    file, groups = np.memmap(path, np.uint8, "r+"), by_object(wanted, manifest.places)
    fetched = store.traffic.downloads().each(
        lambda group: fetch_chunks(store, group, manifest.places),
        groups,
        lambda group: sum(manifest.places[digest].size for digest in group),
    )
    for group, contents in zip(groups, fetched, strict=True):
        for digest, data in zip(group, contents, strict=True):
            for start, tensor, chunk in wanted[digest]:
                box = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
                whole = file[start : start + tensor.size].reshape(*tensor.shape, tensor.itemsize)
                whole[box] = np.frombuffer(data, np.uint8).reshape(*chunk.sizes, tensor.itemsize)
    file.flush()
