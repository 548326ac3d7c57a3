"""Opens a Zarr store on disk, or through one of objds's own stores."""

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import zarr
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest
from zarr.abc.store import Store as ZarrStore
from zarr.core.buffer import Buffer, BufferPrototype

from objds.errors import DataError, NotFoundError
from objds.format.digest import digest_of
from objds.importers.files.places import Place, state_of
from objds.importers.formats.zarr.recognising import METADATA_FILES, is_store
from objds.store import Range, Store
from objds.threads import DaemonPool

_MAX_OBJECT_BYTES = 2**32
_REQUESTS_AT_ONCE = 32


def open_store(folder: Place) -> Any:
    """Open a store's top group or array."""
    if not is_store(folder):
        raise DataError(f"{folder} is no Zarr store: it has none of {', '.join(METADATA_FILES)}.")
    if isinstance(folder, Path):
        return zarr.open(zarr.storage.LocalStore(folder, read_only=True), mode="r")
    return zarr.open(_Remote(folder.store.child(folder.key)), mode="r")


def state_of_store(folder: Place) -> str:
    """A state that changes when the store is rewritten or an array grows. Listing all chunks could take hours."""
    files = [folder / name for name in METADATA_FILES]
    told = [f"{file.name}{state_of(file)}" for file in files if file.is_file()]
    top = open_store(folder)
    if isinstance(top, zarr.Group) and top.metadata.consolidated_metadata is None:
        entries = (entry / name for entry in folder.iterdir() if entry.is_dir() for name in METADATA_FILES)
        told += sorted(f"{file.parent.name}{state_of(file)}" for file in entries if file.is_file())
    return digest_of(text.encode() for text in told)


class _Remote(ZarrStore):
    """Read-only, and lists nothing."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, store: Store) -> None:
        super().__init__(read_only=True)
        self._store, self._pool = store, DaemonPool(_REQUESTS_AT_ONCE, "zarr")

    def __eq__(self, other: object) -> bool:
        return self is other

    def __str__(self) -> str:
        return self._store.url()

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.wrap_future(self._pool.submit(self._get, key, byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return list(await asyncio.gather(*(self.get(key, prototype, wanted) for key, wanted in key_ranges)))

    async def exists(self, key: str) -> bool:
        return await asyncio.wrap_future(self._pool.submit(self._store.stat, key)) is not None

    def _get(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        try:
            if wanted is None:
                return self._store.get(key, _MAX_OBJECT_BYTES)
            if isinstance(wanted, RangeByteRequest):
                start, stop = wanted.start, wanted.end
            elif info := self._store.stat(key):
                start = wanted.offset if isinstance(wanted, OffsetByteRequest) else info.size - wanted.suffix
                start, stop = max(start, 0), info.size
            else:
                return None
            return self._store.get_ranges([Range(key, start, stop - start)])[0]
        except NotFoundError:
            return None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("objds only reads the objects of a Zarr store")

    set = delete = list = list_prefix = list_dir = _refuse
