"""Times the start of a shuffled epoch, for `objds doctor`."""

import threading
import time
from concurrent.futures import wait
from itertools import islice
from typing import NamedTuple

from objds.sources.reader import Reader
from objds.threads import DaemonPool

COLD_SECONDS = 4.0
_RAMP_SECONDS = 1.0  # Transfers find their width meanwhile.
_LOOK_SECONDS = 0.02
_BATCH_BYTES = 2**22  # Large enough for the loop to keep up with the link.
_MOST_BATCH_ROWS = 2**14


class ColdRead(NamedTuple):
    first_batch: float | None
    """Seconds until the first batch came, if it did."""
    rate: float | None
    """Bytes downloaded a second, after the first second. None if the download ended too soon to tell."""


def time_cold_read(reader: Reader) -> ColdRead:
    """Time the first seconds of a shuffled epoch. It leaves downloads running, so close the reader afterwards."""
    start, arrivals, stop = time.perf_counter(), list[float](), threading.Event()

    def read_epoch() -> None:
        blobs = [one.name for one in reader.attributes if one.datatype.is_blob and not one.datatype.is_label]
        undecoded = reader.with_options(decode=dict.fromkeys(blobs, False))
        with undecoded.batches(_batch_size(reader), mode="epochs", rank=0, world_size=1) as batches:
            for _ in islice(batches, batches.steps_per_epoch):
                arrivals.append(time.perf_counter() - start)
                if stop.is_set():
                    return

    # On a thread, since the first batch may take far longer than the trial.
    epoch, reached_at = DaemonPool(1, "doctor").submit(read_epoch), {0.0: 0.0}
    try:
        while not wait([epoch], _LOOK_SECONDS).done and (now := time.perf_counter() - start) < COLD_SECONDS:
            reached_at.setdefault(reader.stats["bytes_downloaded"], now)
        if epoch.done():
            epoch.result()
    finally:
        stop.set()
    size, last = max(reached_at.items())
    if not arrivals:
        return ColdRead(None, size / COLD_SECONDS)
    size_before, before = max(one for one in reached_at.items() if one[1] <= _RAMP_SECONDS)
    return ColdRead(arrivals[0], (size - size_before) / (last - before) if last > 2 * _RAMP_SECONDS else None)


def _batch_size(reader: Reader) -> int:
    row_bytes = max(1.0, float(reader.view.storage.shards.row_bytes.mean()))
    return max(1, min(int(_BATCH_BYTES / row_bytes), _MOST_BATCH_ROWS, len(reader)))
