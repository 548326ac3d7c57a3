"""Reads ahead of callers that go through the rows in order without a loader. A longer scan reads further ahead."""

from dataclasses import dataclass, field

import numpy as np

from objds.errors import UnavailableError
from objds.fetching.columns import Plan
from objds.fetching.downloads import Download, Downloads
from objds.fetching.parts import parts_of
from objds.locks import reading_lock
from objds.sampling.units import RowRuns

_STRIDE = 64
_SCAN_AFTER_BYTES, _AHEAD_PER_BYTE_SCANNED, _MOST_AHEAD_BYTES = 128 * 1024, 128, 96 * 2**20
_MOST_SCANS = 4


def is_ascending(rows: np.ndarray) -> bool:
    """Whether the rows ascend in such small steps that the rows between are worth fetching too."""
    steps = np.diff(rows)
    return bool(((steps > 0) & (steps <= _STRIDE)).all())


@dataclass(eq=False)
class Scan:
    arrays: tuple[int, ...]
    next_row: int
    size: float = 0
    """The bytes that the scan has read so far."""
    until: int = 0
    """The first row that hasn't been asked for."""
    due: int = 0
    """The row at which to ask for more."""
    downloads: list[Download] = field(default_factory=list)


class Scans:
    def __init__(self, downloads: Downloads, by_shards: bool) -> None:
        """`by_shards` is for a node's cache, where the workers of another loader each read their batches of a scan."""
        self._downloads, self._shards, self._by_shards = downloads, downloads.copies.shards, by_shards
        self._slack = (
            max(one.rows for one in self._shards.entries) if by_shards and self._shards.entries else _STRIDE
        )
        self.running: list[Scan] = []
        self._lock = reading_lock()

    def follow(self, plan: Plan, rows: np.ndarray, may_begin: bool) -> Scan | None:
        """The scan that these rows continue, if any. It takes no lock."""
        first = int(rows[0])
        alike = (
            one
            for one in self.running
            if one.arrays == plan.arrays and 0 <= first - one.next_row <= self._slack
        )
        if ((scan := next(alike, None)) is None and not may_begin) or plan.length or not is_ascending(rows):
            return None
        if scan is None:
            # Each file of an edited version is scanned on its own.
            self.running = [
                *self.running[1 - _MOST_SCANS * len(self._shards.runs) :],
                Scan(plan.arrays, int(rows[-1]) + 1),
            ]
            return None
        scan.next_row = int(rows[-1]) + 1
        if not self._by_shards or scan.until or may_begin:
            scan.size += len(rows) * self._row_bytes(scan, first)
        return scan

    def read_ahead(self, scan: Scan) -> None:
        shards, row = self._shards, scan.next_row
        if scan.size < _SCAN_AFTER_BYTES and not self._by_shards:
            return
        with self._lock:
            number = int(shards.locate(np.array(row - 1)))
            most = min(_MOST_AHEAD_BYTES, self._downloads.copies.room(3 * _MOST_AHEAD_BYTES) // 3)
            most //= max(1, sum(bool(one.until) and one.due < shards.rows for one in self.running))
            ahead = int(min(_AHEAD_PER_BYTE_SCANNED * scan.size, most) / self._row_bytes(scan, row - 1))
            end = int(shards.ends[shards.run_of(number).stop - 1])
            start, stop = (
                max(scan.until, int(shards.ends[number]) if self._by_shards else row),
                min(row + ahead, end),
            )
            if stop < end and (self._by_shards or ahead > 2 * shards.entries[number].rows):
                stop = int(shards.starts[shards.locate(np.array(stop))])
            scan.due = shards.rows + 1 if stop == end else row + max(1, ahead // 8)
            if start < stop:
                scan.until, runs = stop, RowRuns(*np.array([[start], [stop], [0]]))
                parts = [(part, 0.0) for _, part in parts_of(shards, scan.arrays, runs)]
                scan.downloads = [one for one in scan.downloads if not one.poll()] + self._downloads.begin(
                    parts, True
                )

    @staticmethod
    def wait(scan: Scan, shards: np.ndarray, rows: np.ndarray) -> None:
        """Wait for the downloads that hold these rows, which are numbered within their shards."""
        for download in scan.downloads:
            ((first, stop),) = download.part.runs
            if ((shards == download.part.shard) & (first <= rows) & (rows < stop)).any():
                while download.result is None:  # It ends by itself, within the timeout of its last progress.
                    download.wait(0.5)
                    download.poll()
                if isinstance(error := download.result, UnavailableError):
                    scan.downloads = [one for one in scan.downloads if one.result is None]
                    raise error

    def _row_bytes(self, scan: Scan, row: int) -> float:
        return float(self._shards.bytes_a_row(scan.arrays, self._shards.locate(np.array([row])))[0])
