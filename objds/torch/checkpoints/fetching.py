"""Fills tensors from a checkpoint. torch.distributed.checkpoint works out which chunks each shard overlaps."""

from collections.abc import Sequence

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.planner import ReadItem

from objds.format.checkpoints.chunks import by_object, fetch_chunks
from objds.format.checkpoints.manifest import Chunk, Manifest, StoredTensor
from objds.store import Store
from objds.torch.checkpoints import tensors
from objds.torch.checkpoints.values import dtype_named


def fill(
    store: Store,
    manifest: Manifest,
    targets: Sequence[tuple[torch.Tensor, StoredTensor]],
    threads: int | None,
) -> None:
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    named = {str(place): pair for place, pair in enumerate(targets) if pair[1].chunks}
    planner.set_up_planner(
        {name: target.detach() for name, (target, _) in named.items()},
        metadata.Metadata({name: _described(stored) for name, (_, stored) in named.items()}),
    )
    wanted: dict[str, list[tuple[torch.Tensor, torch.dtype, Chunk, ReadItem]]] = {}
    for item in planner.create_local_plan().items:
        target, stored = named[item.storage_index.fqn]
        chunk = stored.chunks[item.storage_index.index or 0]
        if all(item.lengths):
            box = planner.transform_tensor(item, tensors.local_part(target))
            use = box, dtype_named(stored.dtype), chunk, item
            wanted.setdefault(chunk.digest, []).append(use)

    def own_place(digests: list[str]) -> memoryview | None:
        first, dtype, chunk, _ = wanted[digests[0]][0]
        fits = manifest.places[digests[0]].whole and (first.dtype, first.shape) == (dtype, chunk.sizes)
        return tensors.memory_of(first) if fits else None

    def buffer_bytes(digests: list[str]) -> int:
        return sum(manifest.places[digest].size for digest in digests) if own_place(digests) is None else 0

    def bring(digests: list[str]) -> None:
        into = own_place(digests)
        for digest, data in zip(digests, fetch_chunks(store, digests, manifest.places, into), strict=True):
            for use in wanted[digest][into is not None :]:
                _copy(data, *use)

    tensors.finish_kernels(target for target, _ in targets)
    tensors.on_threads(
        bring, by_object(wanted, manifest.places), store.traffic.downloads(threads), buffer_bytes
    )
    tensors.finish_kernels(target for target, _ in targets)


def _described(stored: StoredTensor) -> metadata.TensorStorageMetadata:
    chunks = [
        metadata.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in stored.chunks
    ]
    properties = metadata.TensorProperties(dtype=dtype_named(stored.dtype))
    return metadata.TensorStorageMetadata(properties, torch.Size(stored.shape), chunks)


def _copy(data: memoryview, target: torch.Tensor, dtype: torch.dtype, chunk: Chunk, item: ReadItem) -> None:
    fits = (target.dtype, target.shape) == (dtype, chunk.sizes) and tensors.memory_of(target) is not None
    source = target if fits else torch.empty(chunk.sizes, dtype=dtype, device="cpu")
    memory = tensors.memory_of(source)
    assert memory is not None
    memory[:] = data
    if fits:
        return
    for axis, (at, size) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
        source = source.narrow(axis, at, size)
    if target.dtype == dtype and not (target.is_conj() or target.is_neg()):
        target, source = tensors.bits(target), tensors.bits(source)
    target.copy_(source)
