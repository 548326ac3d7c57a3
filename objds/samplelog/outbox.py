"""Holds saves until a background thread has published them."""

import atexit
import multiprocessing.util
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence

from objds.errors import ObjdsError, ObjdsWarning
from objds.process import preload
from objds.samplelog.publisher import Parcel
from objds.samplelog.saves import Save

_MOST_PARCELS_WAITING = 4
_BOOKKEEPING_BYTES = 64


class Outbox:
    """Queues saves in parcels, each sent when it is full, old or flushed. A parcel that fails is kept and retried."""

    def __init__(
        self, send: Callable[[Parcel], None], parcel_bytes: int, interval: float, where: str
    ) -> None:
        self._send, self._parcel_bytes, self._interval, self._where = send, parcel_bytes, interval, where
        self._filling: Parcel | None = None
        self._waiting: deque[Parcel] = deque()
        self._changed = threading.Condition()
        self._running = False
        self._error: BaseException | None = None
        self._at_exit: multiprocessing.util.Finalize[None] | None = None

    def make_room(self) -> None:
        """Wait while too much is unsent, and raise what went wrong in the background."""
        with self._changed:
            self._wait_until(lambda: len(self._waiting) < _MOST_PARCELS_WAITING)

    def add(self, saves: Sequence[Save]) -> None:
        """Queue saves, all for the same commit."""
        with self._changed:
            if self._at_exit is None:
                self._at_exit = _run_at_exit(self._flush_at_exit)
            parcel = self._filling = self._filling or Parcel(due=time.monotonic() + self._interval)
            for save in saves:
                parcel.by_step[save.source.part, save.step].append(save)
                parcel.size += _BOOKKEEPING_BYTES + sum(values.nbytes for values in save.values.values())
            if parcel.size >= self._parcel_bytes:
                self._seal()
            self._start()

    def unsent(self, part: str, steps: range) -> list[Save]:
        with self._changed:
            return [
                save
                for parcel in (*self._waiting, self._filling)
                if parcel is not None
                for step in (steps if len(steps) <= len(parcel.by_step) else _steps_in(parcel, steps))
                for save in parcel.by_step.get((part, step), ())
            ]

    def flush(self) -> None:
        with self._changed:
            self._seal()
            self._error = None  # What failed is still here, so it is tried again.
            if self._waiting:
                last = self._waiting[-1]
                self._wait_until(lambda: last not in self._waiting)

    def _seal(self) -> None:
        if self._filling is not None:
            self._waiting.append(self._filling)
            self._filling = None
            self._changed.notify_all()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        # Each send ends by itself, within the store's timeout of its last progress.
        while True:
            if (error := self._error) is not None:
                self._error = None
                error.add_note(
                    f"Earlier saves to {self._where} are still in memory; flush() tries them again."
                )
                raise error
            if done():
                return
            self._start()
            self._changed.wait(0.5)

    def _start(self) -> None:
        if not self._running and self._error is None:
            threading.Thread(target=self._work, name="objds-samplelog", daemon=True).start()
            self._running = True

    def _work(self) -> None:
        while (parcel := self._next_parcel()) is not None:
            try:
                self._send(parcel)
            except BaseException as error:
                with self._changed:
                    self._error, self._running = error, False
                    self._changed.notify_all()
                return
            with self._changed:
                self._waiting.popleft()
                self._changed.notify_all()

    def _next_parcel(self) -> Parcel | None:
        with self._changed:
            while not self._waiting and self._filling is not None:
                if not self._changed.wait(self._filling.due - time.monotonic()):
                    self._seal()
            if self._waiting:
                return self._waiting[0]
            self._running = False
            if self._at_exit is not None:
                self._at_exit.cancel()
                atexit.unregister(self._at_exit)
                self._at_exit = None
            return None

    def _flush_at_exit(self) -> None:
        try:
            self.flush()
        except (ObjdsError, RuntimeError) as error:
            message = f"The last saves to {self._where} were lost, as the log was not closed: {error}"
            warnings.warn(message, ObjdsWarning, stacklevel=1)


def import_hdf5() -> None:
    """Import the HDF5 libraries now, so that their exit hooks run after ours. Importing h5py at exit crashes Python."""
    preload("h5py")
    preload("tables")


def _run_at_exit(callback: Callable[[], None]) -> "multiprocessing.util.Finalize[None]":
    """Run `callback` once when this process ends. A multiprocessing child runs finalizers, but not `atexit`."""
    import_hdf5()
    finalizer = multiprocessing.util.Finalize(None, callback, exitpriority=10)
    atexit.register(finalizer)
    return finalizer


def _steps_in(parcel: Parcel, steps: range) -> set[int]:
    return {step for _, step in parcel.by_step if step in steps}
