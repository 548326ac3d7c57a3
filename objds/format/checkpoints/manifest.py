"""What one checkpoint holds: each rank's state, the chunks of its tensors, and the objects that store them."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from objds.errors import DataError
from objds.format import keys
from objds.format.checkpoints import trees
from objds.format.checkpoints.trees import Node
from objds.format.commit import check_depth
from objds.format.digest import checked_bytes, damaged
from objds.format.entries import StoredFile, count, matching, typed
from objds.store import Store

MAX_MANIFEST_BYTES = 2**30
MAX_CHUNK_BYTES = 16 * 2**20
_DTYPE = re.compile(r"[a-z][a-z0-9_]{0,40}")

Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order and known by the digest of those bytes."""

    offsets: Shape
    sizes: Shape
    digest: str


class StoredTensor(NamedTuple):
    dtype: str
    itemsize: int
    shape: Shape
    chunks: tuple[Chunk, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def size_of(self, chunk: Chunk) -> int:
        return math.prod(chunk.sizes) * self.itemsize

    @classmethod
    def from_json(cls, entry: Any) -> "StoredTensor":
        dtype, itemsize, shape, chunks = entry
        boxes = (Chunk(_shape(at), _shape(sizes), matching(digest, keys.ID)) for at, sizes, digest in chunks)
        return cls(matching(dtype, _DTYPE), count(itemsize, 1, 64), _shape(shape), tuple(boxes))

    def require_whole(self) -> None:
        for chunk in self.chunks:
            if any(
                at + size > end for at, size, end in zip(chunk.offsets, chunk.sizes, self.shape, strict=True)
            ):
                raise ValueError("a chunk lies outside its tensor")
        distinct = len({chunk.offsets for chunk in self.chunks}) == len(self.chunks)
        if not distinct or sum(map(self.size_of, self.chunks)) != self.size:
            raise ValueError("the chunks don't make up their tensor")


class ChunkObject(NamedTuple):
    """One object: chunks end to end, each given as its digest and its size."""

    key: str
    digest: str
    chunks: tuple[tuple[str, int], ...]

    @property
    def file(self) -> StoredFile:
        return StoredFile("", self.key, sum(size for _, size in self.chunks), self.digest)

    @classmethod
    def from_json(cls, entry: Any) -> "ChunkObject":
        key, digest, chunks = entry
        listed = tuple((matching(one, keys.ID), count(size, 1, MAX_CHUNK_BYTES)) for one, size in chunks)
        return cls(matching(key, keys.FILE_KEY), matching(digest, keys.ID), listed)


class Place(NamedTuple):
    key: str
    offset: int
    size: int
    whole: bool
    """Whether the chunk is all of its object."""


@dataclass(frozen=True)
class Manifest:
    trees: Sequence[Node]
    ranks: Sequence[tuple[int, int]]
    """For each rank, the trees of its state and of its random generators."""
    tensors: Sequence[StoredTensor]
    objects: Sequence[ChunkObject]

    @cached_property
    def places(self) -> dict[str, Place]:
        return places_in(self.objects)

    def state(self, rank: int = 0) -> Node:
        return self.trees[self.ranks[rank][0]]

    def generators(self, rank: int) -> Node:
        return self.trees[self.ranks[rank][1]]

    def encode(self) -> bytes:
        document = {name: getattr(self, name) for name in ("trees", "ranks", "tensors", "objects")}
        raw = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
        if len(raw) > MAX_MANIFEST_BYTES:
            raise DataError(
                f"Apart from its tensors the state takes {len(raw):,} bytes, and the limit is "
                f"{MAX_MANIFEST_BYTES:,}. Keep long lists of numbers as tensors."
            )
        return raw


def places_in(objects: Iterable[ChunkObject]) -> dict[str, Place]:
    places = {}
    for pack in objects:
        offset = 0
        for digest, size in pack.chunks:
            places[digest] = Place(pack.key, offset, size, len(pack.chunks) == 1)
            offset += size
    return places


def boxes_of(shape: Sequence[int], itemsize: int, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Offsets and sizes that cut a tensor into even runs of its row-major bytes, none above `limit`."""
    size = math.prod(shape) * itemsize
    if size <= limit:
        yield from [((0,) * len(shape), tuple(shape))] if size else []
    elif (row := size // shape[0]) <= limit:
        step = math.ceil(shape[0] / math.ceil(shape[0] / (limit // row)))
        for at in range(0, shape[0], step):
            yield (at, *[0] * len(shape[1:])), (min(step, shape[0] - at), *shape[1:])
    else:
        inner = list(boxes_of(shape[1:], itemsize, limit))
        yield from (((at, *offsets), (1, *sizes)) for at in range(shape[0]) for offsets, sizes in inner)


def read_manifest(store: Store, file: StoredFile) -> Manifest:
    where = store.url(file.key)
    if file.size > MAX_MANIFEST_BYTES:
        raise damaged(where, f"its commit gives it {file.size:,} bytes")
    raw = checked_bytes(store, file.key, file.size, file.digest)
    try:
        return _from_document(json.loads(raw))
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise damaged(where, f"it is no checkpoint's manifest ({error})") from None


def _from_document(document: Any) -> Manifest:
    last = len(typed(document["trees"], list)) - 1
    manifest = Manifest(
        trees=document["trees"],
        ranks=[(count(state, 0, last), count(random, 0, last)) for state, random in document["ranks"]],
        tensors=list(map(StoredTensor.from_json, document["tensors"])),
        objects=list(map(ChunkObject.from_json, document["objects"])),
    )
    count(len(manifest.ranks), 1, 2**24)
    for tree in manifest.trees:
        check_depth(tree, 3 * trees.MAX_DEPTH + 8)  # A dict takes three levels of JSON.
        trees.renumbered(tree, lambda number: count(number, 0, len(manifest.tensors) - 1))
        trees.datasets_in(tree)
    for tensor in manifest.tensors:
        tensor.require_whole()
        if any(manifest.places[chunk.digest].size != tensor.size_of(chunk) for chunk in tensor.chunks):
            raise ValueError("a chunk is stored with another size")
    return manifest


def _shape(sizes: Any) -> Shape:
    return tuple(count(size, 0, 2**63 - 1) for size in sizes)
