"""How long a read that no planner foresaw waits for its shards, before it fetches its rows by range."""

import math
import time
import warnings
from collections.abc import Collection

from objds.cache.lease import Outcome
from objds.errors import ObjdsWarning, UnavailableError
from objds.fetching.bar import DownloadBar
from objds.fetching.downloads import NOW, Download, Downloads
from objds.fetching.on_disk import DiskCopies
from objds.fetching.options import Options
from objds.fetching.parts import Part
from objds.fetching.stats import BYTES, RANGED, WAITED, WARNED, Stats

_PATIENCE_SECONDS = 1.5
_REQUEST_COST_BYTES = 512 * 1024  # What could be downloaded for the work of one more request.
_RANGED_SHARE = 0.05
_FULL_SECONDS = 1.0


class Waiting:
    def __init__(
        self, copies: DiskCopies, downloads: Downloads, stats: Stats, options: Options, bar: DownloadBar
    ) -> None:
        self._copies, self._downloads, self._stats, self._options, self._bar = (
            copies,
            downloads,
            stats,
            options,
            bar,
        )
        self._begun: dict[Part, Download] = {}
        self._has_waited = self._is_under_way = self._is_trickling = False
        self._full_until = 0.0

    def goes_first(self, parts: Collection[Part], requests: int) -> bool:
        """The first batch is read by range before any download starts, unless that costs more than its shards."""
        if self._has_waited or self._options.offline:
            return False
        self._has_waited, absent = True, self._copies.absent(one.shard for one in parts)
        return sum(one.size for one in parts if one.shard in absent) > requests * _REQUEST_COST_BYTES

    def note_warm_batch(self) -> None:
        self._is_under_way, self._is_trickling = True, False

    def begin(self, parts: Collection[Part], urgent: bool) -> tuple[list[Download], bool]:
        """Start these downloads. Also returns whether one of them failed before, other than by an outage."""
        has_failed = False
        for part in parts:
            earlier = self._begun.get(part)
            if earlier is not None and earlier.poll() and isinstance(earlier.result, BaseException):
                has_failed |= not isinstance(earlier.result, UnavailableError)
        downloads = self._downloads.begin([(part, NOW) for part in parts], urgent)
        self._begun |= {one.part: one for one in downloads}
        return downloads, has_failed

    def wait(self, parts: Collection[Part], urgent: bool) -> None:
        began = moved_at = time.monotonic()
        if not urgent and began < self._full_until:
            return
        timeout, downloaded = self._options.timeout, self._stats.total(BYTES)
        brief = min(_PATIENCE_SECONDS, timeout / 10)
        deadline = began + (math.inf if self._options.offline else 0.0 if self._is_trickling else brief)
        pending, has_failed = self.begin(parts, urgent)
        try:
            while pending := [one for one in pending if not self._is_over(one)]:
                now = time.monotonic()
                if downloaded != (downloaded := self._stats.total(BYTES)):
                    moved_at = now
                if now >= deadline:
                    # Ranged reads keep a loop going through a long download, as long as they hardly slow it.
                    costly = self._stats.total(RANGED) > _RANGED_SHARE * downloaded
                    flowing = now < moved_at + brief and now < began + timeout / 4
                    # Copies that only wait for their check are quicker to wait for than to fetch again.
                    # A download that failed before is seen to its end, or a lasting error would reach no caller.
                    due = has_failed or not self._copies.absent(one.part.shard for one in pending)
                    if not (due or (costly and flowing)) or now > began + timeout:
                        self._is_trickling = not self._is_under_way
                        break
                    deadline = now + 0.02
                self._bar.keep_up()
                pending[0].wait(min(deadline - now, 0.5))
        finally:
            self._stats.add(WAITED, time.monotonic() - began)

    def _is_over(self, download: Download) -> bool:
        if download.poll(hurried=True) or download.result is Outcome.NO_ROOM:
            self._begun.pop(download.part, None)
            if isinstance(download.result, BaseException):
                raise download.result
            if download.result is Outcome.NO_ROOM:
                self._report_full()
            return True
        if self._options.offline and download.held_up_for(Outcome.BUSY) > self._options.timeout:
            raise self._copies.held_up(self._copies.shards.where(download.part.shard))
        return False

    def _report_full(self) -> None:
        self._full_until, shards = time.monotonic() + _FULL_SECONDS, self._copies.shards
        if not self._stats.total(WARNED):
            self._stats.add(WARNED, 1)
            warnings.warn(
                f"The cache has no room for the shards of {shards.store.url()} that these reads touch, so rows "
                "are fetched one by one, which is slow. Shuffle with objds.torch.DataLoader, which needs only a small "
                f"part of them at a time. All of them take {int(shards.cached_sizes.sum()):,} bytes. "
                + self._copies.lease.advice_for_room(),
                ObjdsWarning,
                stacklevel=1,
            )
