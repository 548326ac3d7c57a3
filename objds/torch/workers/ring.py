"""Shared memory that a loader's worker fills again and again.

torch gives every tensor new shared memory, whose pages and handshake cost far more than filling them. Here a worker
keeps its slots, and the receiver keeps them mapped. A slot is filled again only once the receiver has dropped every
tensor in it, so a batch stays the caller's own. The slots are torch's, so on Linux they have no name to leak.
"""

import math
import os
import threading
import weakref
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, NamedTuple

import numpy as np
import torch

from objds.process import PerProcess, after_fork

MAX_SLOTS = 32
LEAST_BYTES = 2**15
"""Tensors up to this size are quicker through the pipe."""
_HEADER = 64  # Its first byte is the slot's state. The worker sets LENT, and the receiver the others.
_FREE, _LENT, _RETIRED = range(3)


class Loan(NamedTuple):
    """A reference to bytes in a slot. It must be sent by multiprocessing's pickler, and taken once."""

    ring: bytes
    slot: int
    size: int
    memory: torch.Tensor | None
    """The slot's shared memory, sent only with its first loan."""
    lifeline: Any
    """A pipe that closes when the worker ends, sent only with a ring's first loan."""


class _Lender:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._name = os.urandom(16)
        self._slots: list[np.ndarray] = []
        self._lifeline: Any = None
        self._in_use: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
        self._unsent: dict[int, int] = {}
        """The slots that batches are built in, by the address of their bytes."""

    def spare(self, size: int) -> np.ndarray | None:
        at = self._fitting(self._unused(), size)
        if at is None or len(self._slots[at]) > 2 * size:
            return None
        data = self._in_use[at] = np.frombuffer(self._slots[at].data, np.uint8, size, _HEADER)
        self._unsent[data.ctypes.data] = at
        return data

    def lend(self, data: np.ndarray) -> Loan | None:
        slots, needed, memory, lifeline = self._slots, _HEADER + len(data), None, None
        at = self._unsent.pop(data.ctypes.data, None)
        if at is not None and at in self._in_use and slots[at].ctypes.data + _HEADER == data.ctypes.data:
            slots[at][0] = _LENT
            return Loan(self._name, at, len(data), None, None)
        unused = self._unused()
        if (at := self._fitting(unused, len(data))) is None:
            if (at := unused[0] if unused else len(slots)) == MAX_SLOTS:
                return None
            # With room to spare, since padded batches differ in size.
            storage = torch.UntypedStorage._new_shared(needed + needed // 8)  # type: ignore[no-untyped-call]
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            slots[at : at + 1] = [memory.numpy()]
        if self._lifeline is None:
            lifeline, self._lifeline = Pipe(duplex=False)
        slots[at][0] = _LENT
        slots[at][_HEADER:needed] = data
        return Loan(self._name, at, len(data), memory, lifeline)

    def _unused(self) -> list[int]:
        """The free slots, smallest first."""
        unused = (at for at, slot in enumerate(self._slots) if slot[0] != _LENT and at not in self._in_use)
        return sorted(unused, key=lambda at: len(self._slots[at]))

    def _fitting(self, unused: list[int], size: int) -> int | None:
        slots = self._slots
        return next((at for at in unused if slots[at][0] == _FREE and len(slots[at]) >= _HEADER + size), None)


class _Borrower:
    """The receiving side of the rings. Only the thread that takes a loader's batches uses it."""

    def __init__(self) -> None:
        self.slots: dict[int, memoryview] = {}
        # Polled, since Python would swallow a Ctrl-C that came during a callback.
        self.held: dict[int, tuple[weakref.ref[np.ndarray], int]] = {}

    def take(self, loan: Loan) -> np.ndarray:
        for at, (data, forks) in list(self.held.items()):
            if data() is None:
                del self.held[at]
                # A process that was forked meanwhile has the batch too, and nothing tells when it is done.
                self.slots[at][0] = _FREE if forks == _forks else _RETIRED
        if loan.memory is not None:
            self.slots[loan.slot] = loan.memory.numpy().data
        taken = np.frombuffer(self.slots[loan.slot], np.uint8, loan.size, _HEADER)
        self.held[loan.slot] = weakref.ref(taken), _forks
        return taken


_lender: PerProcess[_Lender] = PerProcess()
_borrowers: dict[bytes, _Borrower] = {}
_forks = 0


class SpareSlots:
    """In a worker: memory to build a batch in, from which it is lent without a copy.

    It takes only slots that earlier batches needed, so rows that are never sent cost no shared memory.
    """

    def empty(self, name: object, shape: tuple[int, ...]) -> np.ndarray:
        data, size = None, math.prod(shape)
        if size > LEAST_BYTES:
            lender = _lender.get(_Lender)
            with lender.lock:
                data = lender.spare(size)
        return np.empty(shape, np.uint8) if data is None else data.reshape(shape)


def lend(data: np.ndarray) -> Loan | None:
    """In a worker: these bytes in a slot. None if the receiver holds all the slots."""
    lender = _lender.get(_Lender)
    with lender.lock:
        return lender.lend(data)


def take(loan: Loan) -> np.ndarray:
    """In the receiver: the bytes, which stay as they are while anything refers to them."""
    borrower = _borrowers.get(loan.ring)
    if loan.lifeline is not None:
        borrower = _borrowers[loan.ring] = _Borrower()
        watch = threading.Thread(
            target=_forget, args=(loan.ring, loan.lifeline), name="objds-ring", daemon=True
        )
        watch.start()
    if borrower is None:
        raise ConnectionResetError("A DataLoader worker ended before its batch was taken.")
    return borrower.take(loan)


def _forget(ring: bytes, lifeline: Any) -> None:
    with lifeline, suppress(EOFError, OSError):
        lifeline.recv_bytes()
    del _borrowers[ring]


def _count_fork() -> None:
    global _forks
    _forks += 1


after_fork(_borrowers.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork)
