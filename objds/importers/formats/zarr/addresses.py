"""From a Zarr array's metadata to the addresses of its chunks."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from objds.format.links.decoding import Unpacking
from objds.format.links.index import MAX_CHUNK_BYTES
from objds.format.links.segments import FILE, OFFSET, Encoding, Ints, Segment
from objds.format.links.zarr import SAFE_CODECS, ZarrChunks, codec_text
from objds.importers.surveying.addresses import Address, chunk_places
from objds.importers.surveying.fields import AsType
from objds.importers.surveying.survey import Array, Unreadable

_SHARDING = "sharding_indexed"
_SAFE = {*SAFE_CODECS, "bytes", "transpose", _SHARDING, "vlen-utf8", "vlen-bytes"}

CodecConfig = dict[str, Any]
"""Its settings, with its name as `id`."""


def require_safe_codecs(metadata: Any) -> None:
    def names(codecs: list[CodecConfig]) -> Iterator[str]:
        for codec in codecs:
            yield codec["id"]
            yield from names(_listed([*codec.get("codecs", ()), *codec.get("index_codecs", ())]))

    if unsafe := [name for name in names(_codecs(metadata)) if name not in _SAFE]:
        raise Unreadable(f"uses the codec {unsafe[0]!r:.40}, which objds doesn't run: save it with zstd")


def find_addresses(array: Array, stored: Any, name: str) -> dict[str, Address | str]:
    dtype, convert = stored.dtype, array.leaves.get(array.name, ((), None))[1]
    if dtype.kind not in "biufcS" or not array.rows or not isinstance(convert, AsType | Unpacking):
        return dict.fromkeys(array.leaves, "variable-length" if dtype.hasobject else "converted")
    if math.prod(stored.chunks) * dtype.itemsize > MAX_CHUNK_BYTES:
        raise Unreadable(f"has chunks of over {MAX_CHUNK_BYTES:,} bytes: save it with smaller ones")
    metadata, codecs = stored.metadata, _codecs(stored.metadata)
    sharding = codecs[0] if [one["id"] for one in codecs] == [_SHARDING] else None
    order, dtype, codecs = _in_memory(metadata, dtype, _listed(sharding["codecs"]) if sharding else codecs)
    file_shape = stored.shards or stored.chunks
    per_file = tuple(whole // step for whole, step in zip(file_shape, stored.chunks, strict=True))
    grid = tuple(-(-size // step) for size, step in zip(stored.shape, file_shape, strict=True))
    if math.prod(grid) >= 2**62:
        raise Unreadable(f"has {math.prod(grid):,} chunks, which is more than a link can number")
    try:
        layout = ZarrChunks(*_key_parts(metadata), grid, tuple(map(codec_text, codecs)))
    except ValueError as error:
        raise Unreadable(f"has codecs that a link can't undo ({error}): import it") from None
    encoding = Encoding(
        chunk=tuple(stored.chunks[axis] for axis in order),
        filters=(),
        contiguous=False,
        item_bytes=dtype.itemsize,
        field_offset=0,
        dtype=np.dtype(dtype.str),
        field_shape=(),
        axes=tuple(map(order.index, array.axes or range(len(order)))),
        fill=(
            np.zeros((), dtype) if stored.fill_value is None else np.array(stored.fill_value, dtype)
        ).tobytes(),
        decoding=convert if isinstance(convert, Unpacking) else None,
        zarr=_sharded(layout, sharding, math.prod(per_file)) if sharding else layout,
    )
    shape = tuple(stored.shape[axis] for axis in order)
    return {array.name: Address.unlisted(name, encoding, shape, partial(_records, order, grid, per_file))}


def _codecs(metadata: Any) -> list[CodecConfig]:
    if metadata.zarr_format == 2:
        return [one.get_config() for one in (*(metadata.filters or ()), metadata.compressor) if one]
    return _listed([one.to_dict() for one in metadata.codecs])


def _listed(codecs: Any) -> list[CodecConfig]:
    """Zarr 3's codecs as numcodecs' settings."""
    return [{**one.get("configuration", {}), "id": one["name"].removeprefix("numcodecs.")} for one in codecs]


def _in_memory(
    metadata: Any, dtype: np.dtype[Any], codecs: list[CodecConfig]
) -> tuple[Ints, np.dtype[Any], list[CodecConfig]]:
    """The order of a decoded chunk's axes, its type, and the codecs that it takes to get there."""
    order = tuple(range(len(metadata.shape)))
    if metadata.zarr_format == 2:
        return order[::-1] if metadata.order == "F" else order, dtype, codecs
    while codecs[0]["id"] == "transpose":
        order, codecs = tuple(order[axis] for axis in codecs[0]["order"]), codecs[1:]
    if codecs[0]["id"] == "bytes" and codecs[0].get("endian") == "big":
        return order, dtype.newbyteorder(">"), codecs[1:]
    return (
        order,
        dtype.newbyteorder("<"),
        [one for one in codecs if one["id"] != "bytes" or one.get("endian") == "big"],
    )


def _key_parts(metadata: Any) -> tuple[str, str]:
    if metadata.zarr_format == 2:
        return "", metadata.dimension_separator
    keys = metadata.chunk_key_encoding
    if keys.name not in ("default", "v2"):
        raise ValueError(f"its chunks are named by {keys.name!r:.40}")
    return f"c{keys.separator}" * (keys.name == "default"), keys.separator


def _sharded(layout: ZarrChunks, sharding: CodecConfig, chunks: int) -> ZarrChunks:
    first, *others = _listed(sharding["index_codecs"])
    if first != {"id": "bytes", "endian": "little"} or [one["id"] for one in others] not in ([], ["crc32c"]):
        raise Unreadable("has shards with an unusual index: import it")
    at_start = sharding.get("index_location") == "start"
    return layout._replace(per_shard=chunks, index_at_start=at_start, index_has_checksum=bool(others))


def _records(order: Ints, grid: Ints, per_file: Ints, part: Segment) -> np.ndarray:
    """Each chunk's file, and its number in that. A worker looks up the rest."""
    records, places = (
        np.zeros(part.chunks.shape, np.uint64),
        dict(zip(order, chunk_places(part), strict=True)),
    )
    files, inside = zip(*(np.divmod(places[axis], count) for axis, count in enumerate(per_file)), strict=True)
    records[..., FILE] = np.ravel_multi_index(files, grid)
    records[..., OFFSET] = np.ravel_multi_index(inside, per_file)
    return records
