"""Shared memory that a loader's worker fills again and again.

torch gives every tensor new shared memory, whose pages and handshake cost far more than filling them. Here a worker
keeps its slots, and the receiver keeps them mapped. A slot is filled again only once the receiver has dropped every
tensor in it, so a batch stays the caller's own. The slots are torch's, so on Linux they have no name to leak.
"""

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
_HEADER = 64  # Its first byte is the slot's state. The worker sets LENT, and the receiver the others.
_FREE, _LENT, _RETIRED = range(3)


class Loan(NamedTuple):
    """Where some bytes are. It must be sent by multiprocessing's pickler, and taken once."""

    ring: bytes
    slot: int
    size: int
    memory: torch.Tensor | None
    """Only with a slot's first loan."""
    lifeline: Any
    """Only with a ring's first: a pipe that closes when the worker ends."""


class _Lender:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._name = os.urandom(16)
        self._slots: list[np.ndarray] = []
        self._lifeline: Any = None

    def lend(self, data: np.ndarray) -> Loan | None:
        slots, needed, memory, lifeline = self._slots, _HEADER + len(data), None, None
        unused = sorted(
            (at for at, slot in enumerate(slots) if slot[0] != _LENT), key=lambda at: len(slots[at])
        )
        at = next((at for at in unused if slots[at][0] == _FREE and len(slots[at]) >= needed), None)
        if at is None:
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


class _Borrower:
    """Only the thread that takes a loader's batches uses it."""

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


def lend(data: np.ndarray) -> Loan | None:
    """In a worker: a copy of these bytes in a slot. None if the receiver holds all the slots."""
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
