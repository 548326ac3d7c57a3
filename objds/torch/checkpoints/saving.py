"""One save: each rank hashes its chunks, rank 0 deals out the new ones, all upload, and rank 0 commits."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from operator import add, itemgetter
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

from objds.errors import ConfigError, DataError, ObjdsError, ObjdsWarning
from objds.format import keys
from objds.format.checkpoints import trees
from objds.format.checkpoints.chunks import packed
from objds.format.checkpoints.manifest import (
    MAX_CHUNK_BYTES,
    Chunk,
    ChunkObject,
    Manifest,
    Shape,
    StoredTensor,
    boxes_of,
    places_in,
)
from objds.format.checkpoints.series import Series
from objds.format.digest import digest_of
from objds.ranks import usable_cores
from objds.store.transfers import Transfers, Width
from objds.torch.checkpoints import tensors
from objds.torch.checkpoints.group import RankGroup
from objds.torch.checkpoints.stateful import global_generators
from objds.torch.checkpoints.values import SHARED_BY, Encoder

_MOST_HASHING = 8
_PER_RANK = 10**9  # object numbers


class CheckpointSave:
    def __init__(self, group: RankGroup, name: str, step: int, threads: int | None) -> None:
        self._group, self._name, self._step, self._threads = group, name, step, threads
        self._boxes: dict[Any, torch.Tensor] = {}
        """This rank's chunks, once each however many names they have."""
        self._by_digest: dict[str, torch.Tensor] = {}
        self._cuts: dict[int, list[tuple[Shape, Shape, Any]]] = {}

    def capture(self, state: Mapping[str, Any], models: Mapping[str, torch.nn.Module], copy: bool) -> None:
        """Take the state as it is now. Without `copy`, its tensors must stay as they are until `publish` ends."""
        if not isinstance(state, Mapping) or not state:
            raise ConfigError(f"state is a dict such as {{'model': model}}, not {state!r:.60}.")
        encoder = Encoder(models, is_alone=self._group.size == 1)
        self._trees = [encoder.encode_state(state), encoder.encode(global_generators())]
        self._kinds = [
            (tensors.dtype_name(one.dtype), one.element_size(), tuple(one.shape), whole)
            for (_, one), whole in zip(encoder.tensors, _whole_ids(encoder.tensors), strict=True)
        ]
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner({str(place): one for place, (_, one) in enumerate(encoder.tensors)})
        for item in planner.create_local_plan().items:
            assert item.tensor_data is not None
            number = int(item.index.fqn)
            self._cut(number, tensors.local_part(encoder.tensors[number][1]), item.tensor_data.chunk.offsets)
        tensors.finish_kernels(self._boxes.values())
        if copy:
            copies = tensors.on_threads(tensors.copied, self._boxes.values(), self._cores)
            self._boxes = dict(zip(self._boxes, copies, strict=True))

    def publish(self, open_series: Callable[[], Series], keep: int | None) -> None:
        def begin() -> Any:
            self._series = open_series()
            return self._describe()

        try:
            attempt, mine = self._group.exchange(begin, self._deal)
            self._group.exchange(lambda: self._upload(attempt, mine), lambda told: self._commit(told, keep))
        finally:
            self._boxes.clear()  # An error's traceback must not keep the copies.
            self._by_digest.clear()

    @property
    def _cores(self) -> Transfers:
        return Transfers("checkpoint", Width(min(self._threads or _MOST_HASHING, usable_cores())))

    def _cut(self, number: int, local: torch.Tensor, origin: torch.Size) -> None:
        cuts = self._cuts.setdefault(number, [])
        for offsets, sizes in boxes_of(local.shape, local.element_size(), MAX_CHUNK_BYTES):
            box = local
            for axis, (at, size) in enumerate(zip(offsets, sizes, strict=True)):
                box = box if size == box.shape[axis] else box.narrow(axis, at, size)
            self._boxes.setdefault(known_as := tensors.identity(box), box)
            cuts.append((tuple(map(add, origin, offsets)), sizes, known_as))

    def _describe(self) -> Any:
        found = tensors.on_threads(
            lambda box: digest_of([tensors.bytes_of(box)]), self._boxes.values(), self._cores
        )
        digests = dict(zip(self._boxes, found, strict=True))
        self._by_digest = dict(zip(found, self._boxes.values(), strict=True))
        described = [
            (whole, (*kind, [(at, sizes, digests[box]) for at, sizes, box in self._cuts.get(number, ())]))
            for number, (*kind, whole) in enumerate(self._kinds)
        ]
        return {"name": self._name, "trees": self._trees, "tensors": described}

    def _deal(self, told: list[Any]) -> list[Any]:
        """Assign the uploads: each chunk that the store lacks goes to the least busy of the ranks that have it."""
        for rank, one in enumerate(told):
            if one["name"] != self._name:
                raise ConfigError(f"Rank 0 saves step {self._name}, and rank {rank} step {one['name']}.")
        parts = [[(whole, StoredTensor.from_json(entry)) for whole, entry in one["tensors"]] for one in told]
        self._merged = _merge([one["trees"] for one in told], parts)
        sizes = {c.digest: tensor.size_of(c) for tensor in self._merged.tensors for c in tensor.chunks}
        reusable = self._series.reusable(self._name, self._step)
        self._reused = [pack for pack in reusable if any(digest in sizes for digest, _ in pack.chunks)]
        stored = places_in(self._reused)
        holders: dict[str, list[int]] = {digest: [] for digest in sizes if digest not in stored}
        for rank, own in enumerate(parts):
            for digest in {chunk.digest for _, part in own for chunk in part.chunks} & holders.keys():
                holders[digest].append(rank)
        self._attempt, loads = keys.new_id(), [0] * len(told)
        shares: list[list[str]] = [[] for _ in told]
        for digest in sorted(holders, key=lambda digest: len(holders[digest])):
            rank = min(holders[digest], key=loads.__getitem__)
            loads[rank] += sizes[digest]
            shares[rank].append(digest)
        return [(self._attempt, share) for share in shares]

    def _upload(self, attempt: str, digests: list[str]) -> list[ChunkObject]:
        def put(numbered: tuple[int, list[str]]) -> ChunkObject:
            number, pack = numbered
            key, parts = keys.file_key(attempt, number), [tensors.bytes_of(self._by_digest[d]) for d in pack]
            self._series.store.put(key, parts)
            whole = digest_of(parts) if len(pack) > 1 else pack[0]
            if [digest_of([part]) for part in parts] != pack:
                raise DataError(
                    "A tensor changed while it was being saved, so nothing was published. Stop whatever writes "
                    "to it, or save with blocking=False."
                )
            return ChunkObject(key, whole, tuple(zip(pack, map(len, parts), strict=True)))

        def copied_bytes(numbered: tuple[int, list[str]]) -> int:
            boxes = (self._by_digest[digest] for digest in numbered[1])
            return sum(box.nbytes for box in boxes if tensors.memory_of(box) is None)

        packs = packed((digest, self._by_digest[digest].nbytes) for digest in digests)
        numbered, uploads = (
            enumerate(packs, 1 + self._group.rank * _PER_RANK),
            self._series.store.traffic.uploads(self._threads),
        )
        return tensors.on_threads(put, numbered, uploads, copied_bytes)

    def _commit(self, told: list[Any], keep: int | None) -> list[None]:
        merged, uploaded = self._merged, [ChunkObject.from_json(pack) for packs in told for pack in packs]
        manifest = Manifest(merged.trees, merged.ranks, merged.tensors, [*self._reused, *uploaded])
        self._series.add(self._name, self._step, manifest, self._attempt, keep)
        free_or_warn(self._series)
        return [None] * len(told)


def free_or_warn(series: Series) -> None:
    try:
        series.free()
    except ObjdsError as error:
        warnings.warn(f"Dropped checkpoints were not freed: {error}", ObjdsWarning, stacklevel=2)


def _whole_ids(named: list[tuple[str, Any]]) -> Iterator[str | None]:
    """For each sharded tensor, an id that its shards on all ranks share.

    Two stages of a pipeline may use the same name, and so may {"a.b": x, "a": {"b": y}}.
    """
    seen: Counter[str] = Counter()
    for name, tensor in named:
        if tensors.is_sharded(tensor):
            seen[name] += 1
            yield f"{name}@{digest_of([json.dumps([seen[name], tensor.device_mesh.mesh.tolist()]).encode()])}"
        else:
            yield None


def _share_items(states: list[trees.Node]) -> None:
    """Gives each rank all items of the dicts that it shares with others."""
    wholes: dict[tuple[str, tuple[int, ...]], list[trees.Node]] = {}
    for tree in states:
        for name, node in [pair for pair in trees.walk(tree) if trees.is_tagged(pair[1], SHARED_BY)]:
            wholes.setdefault((name, tuple(node.pop(SHARED_BY))), []).append(node)
    for (name, ranks), nodes in wholes.items():
        if len(nodes) != len(ranks):
            raise DataError(
                f"Each of the ranks {list(ranks)} has a part of {name!r}. Save it on all of them."
            )
        items = sorted((pair for node in nodes for pair in node["dict"]), key=itemgetter(0))
        for node in nodes:
            node["dict"] = items


def _merge(states: list[list[trees.Node]], parts: list[list[tuple[str | None, StoredTensor]]]) -> Manifest:
    """The manifest of all ranks: each tensor's shards are joined, and equal states are listed once."""
    shards: dict[str, dict[Shape, Chunk]] = {}
    for whole, part in (pair for own in parts for pair in own):
        for chunk in part.chunks if whole else ():
            shards.setdefault(whole or "", {}).setdefault(chunk.offsets, chunk)
    stored: dict[StoredTensor, int] = {}
    joined: dict[tuple[str, StoredTensor], int] = {}

    def number_of(whole: str | None, part: StoredTensor) -> int:
        if whole is None:
            return stored.setdefault(part, len(stored))
        if (known_as := (whole, part._replace(chunks=()))) not in joined:
            tensor = part._replace(chunks=tuple(sorted(shards.get(whole, {}).values())))
            try:
                tensor.require_whole()
            except ValueError:
                raise DataError(
                    f"The ranks' shards don't make up {whole.rpartition('@')[0]!r}. Save it under that name on "
                    "every rank of its mesh, without distributed=False."
                ) from None
            joined[known_as] = stored.setdefault(tensor, len(stored))
        return joined[known_as]

    numbered = []
    for own_trees, own in zip(states, parts, strict=True):
        numbers = [number_of(*pair) for pair in own]
        numbered.append([trees.renumbered(tree, numbers.__getitem__) for tree in own_trees])
    if len(states) > 1:
        _share_items([state for state, _ in numbered])
    distinct: dict[str, int] = {}
    ranks = []
    for own_trees in numbered:
        state, generators = (distinct.setdefault(json.dumps(tree), len(distinct)) for tree in own_trees)
        ranks.append((state, generators))
    return Manifest(list(map(json.loads, distinct)), ranks, list(stored), ())
