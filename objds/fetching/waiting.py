"""How long a read waits for its shards before it fetches its rows by range."""

import math
import time
import warnings
from collections.abc import Collection

from objds.cache.lease import Outcome
from objds.errors import ObjdsWarning
from objds.fetching.bar import DownloadBar
from objds.fetching.downloads import Downloads
from objds.fetching.local import LocalShards
from objds.fetching.options import Options
from objds.fetching.shards import ShardSet
from objds.fetching.stats import BYTES, RANGED, WAITED, WARNED, Stats

_PATIENCE_SECONDS = 1.5
_REQUEST_COST_BYTES = 512 * 1024  # What could be downloaded for the work of one more request.
_RANGED_SHARE = 0.05
_FULL_SECONDS = 1.0
_CROWDED_SECONDS = 30.0
_ROOM_POLL_SECONDS = 0.005


class Waiting:
    def __init__(
        self,
        shards: ShardSet,
        local: LocalShards,
        downloads: Downloads,
        stats: Stats,
        options: Options,
        label: str,
    ) -> None:
        self._shards, self._local, self._downloads = shards, local, downloads
        self._stats, self._options = stats, options
        self._bar = DownloadBar(label, options.progress, stats, local.missing_pins)
        self.has_waited = self._is_under_way = self._is_trickling = False
        self._full_until = self._crowded_until = 0.0

    def goes_first(self, shards: Collection[int], requests: int) -> bool:
        """The first batch is read by range before any download starts, unless that costs more than its shards."""
        if self.has_waited or self._options.offline or not shards:
            return False
        self.has_waited = True
        absent = sum(self._shards.entries[shard].download_size for shard in self._local.absent(shards))
        return absent > requests * _REQUEST_COST_BYTES

    def note_warm_batch(self) -> None:
        self._is_under_way, self._is_trickling = True, False

    def wait(self, shards: list[int], urgent: bool) -> None:
        """Map what arrives in time."""
        began = moved_at = time.monotonic()
        if not shards or (not urgent and began < self._full_until):
            return
        deadline, pending, downloaded = began + self._patience(shards), set(shards), self._stats.total(BYTES)
        self._downloads.need(shards, urgent)
        while pending:
            self._bar.keep_up()
            now = time.monotonic()
            for shard, outcome in self._downloads.wait(pending, max(0, min(deadline - now, 0.5))).items():
                pending.remove(shard)
                if outcome is Outcome.NO_ROOM and self._room_is_coming(shard, began):
                    time.sleep(_ROOM_POLL_SECONDS)
                    pending.add(shard)
                    self._downloads.need([shard], urgent)
                elif outcome is Outcome.READY:
                    self._local.open(shard)
                elif outcome is Outcome.BUSY and self._options.offline:
                    raise self._local.held_up(self._shards.where(shard))
            if downloaded != (downloaded := self._stats.total(BYTES)):
                moved_at = time.monotonic()
            if pending and now >= deadline:
                # Ranged reads keep a loop going through a long download, as long as they hardly slow it.
                costly = self._stats.total(RANGED) > _RANGED_SHARE * downloaded
                flowing = now < moved_at + self._brief and now < began + self._options.timeout / 4
                # Copies that only wait for their check are quicker to wait for than to fetch again.
                # A download that failed before is seen to its end, or a lasting error would reach no caller.
                due = self._downloads.failed_before(pending) or not self._local.absent(pending)
                if not (due or (costly and flowing)) or now > began + self._options.timeout:
                    self._is_trickling = not self._is_under_way
                    break
                deadline = now + 0.02
        self._stats.add(WAITED, time.monotonic() - began)

    @property
    def _brief(self) -> float:
        return min(_PATIENCE_SECONDS, self._options.timeout / 10)

    def _patience(self, shards: list[int]) -> float:
        if self._options.offline:
            return math.inf
        # Once under way, a loader gains nothing from ranged reads: they only slow the shards it waits for.
        if self._is_under_way and set(map(self._local.name, shards)) <= self._local.lease.all_pins():
            return self._options.timeout / 4
        return 0.0 if self._is_trickling else self._brief

    def _room_is_coming(self, shard: int, since: float) -> bool:
        """A loader's own pins fit the cache, so what crowds one out is a slower rank's, or another job's."""
        pins, now = self._local.lease.all_pins(), time.monotonic()
        if not pins:
            self._report_full()
        if self._local.name(shard) not in pins or now < self._crowded_until:
            return False
        if now > since + _PATIENCE_SECONDS:
            self._crowded_until = now + _CROWDED_SECONDS
        return True

    def _report_full(self) -> None:
        self._full_until = time.monotonic() + _FULL_SECONDS
        if not self._stats.total(WARNED):
            self._stats.add(WARNED, 1)
            warnings.warn(
                f"The cache has no room for the shards of {self._shards.store.url()} that these reads touch, so rows "
                "are fetched one by one, which is slow. Shuffle with objds.torch.DataLoader, which mixes only as many "
                f"shards as fit, or raise cache_limit to {int(self._shards.cached_sizes.sum()):,} bytes.",
                ObjdsWarning,
                stacklevel=1,
            )
