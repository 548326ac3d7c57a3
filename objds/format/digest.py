"""Checksums: xxh3-128 for objects, xxh3-64 for blocks."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import IO

import xxhash

from objds.errors import IntegrityError, NotFoundError
from objds.format.refetch import with_refetch
from objds.store import Bytes, Store

block_checksum = xxhash.xxh3_64_intdigest


def digest_of(parts: Iterable[Bytes]) -> str:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def checked_stream(
    store: Store, key: str, size: int, digest: str, into: memoryview | None = None
) -> Generator[Bytes, None, None]:
    """A stored object in pieces. Trust none of them until the last has come without an error.

    Pieces can't be taken back, so it is the caller that goes inside `with_refetch`.
    """
    hasher = xxhash.xxh3_128()
    try:
        with closing(store.stream(key, size, into)) as pieces:
            for piece in pieces:
                hasher.update(piece)
                yield piece
    except NotFoundError as error:
        raise missing(store.url(key)) from error
    if hasher.hexdigest() != digest:
        raise damaged(store.url(key), f"its digest is {hasher.hexdigest()}, and its commit says {digest}")


def checked_bytes(store: Store, key: str, size: int, digest: str) -> bytearray:
    def fetch() -> bytearray:
        # Grown as bytes arrive, so that a false size reserves no memory.
        whole = bytearray()
        for piece in checked_stream(store, key, size, digest):
            whole += piece
        return whole

    return with_refetch(fetch)


def check_stored(store: Store, key: str, size: int, digest: str, copy: IO[bytes] | None = None) -> None:
    """Hash a stored object of any size. `copy` is left holding it, ready to be read from the start."""

    def fetch() -> None:
        pieces = checked_stream(store, key, size, digest)
        if copy is None:
            for _ in pieces:
                pass
        else:
            copy.seek(0)
            copy.writelines(pieces)
            copy.seek(0)

    with_refetch(fetch)


def damaged(where: str, cause: str) -> IntegrityError:
    return IntegrityError(
        f"{where} is damaged: {cause}. Restore it from a copy; `objds verify` checks the rest."
    )


def missing(where: str) -> IntegrityError:
    return IntegrityError(
        f"{where} is missing. If the dataset or this version was deleted, open it again; otherwise restore "
        "the object from a copy."
    )
