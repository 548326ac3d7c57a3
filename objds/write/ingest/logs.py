"""The logs of an ingestion: one for each input that gave rows."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from objds.errors import ConfigError
from objds.write.logs import LogWriter
from objds.write.target import Target
from objds.write.uploader import Uploader


class InputLogs:
    def __init__(self, names: Sequence[str], target: Target, refresh: bool) -> None:
        """Refuses names that are taken before any work is done."""
        # Logs get their own attempt id, since everything under the job's is cleaned up with its records.
        self._writer = LogWriter(
            target.history,
            Uploader(target.store, target.config.compressor),
            refresh or target.already_published,
        )
        self._names, self.tables, self.check = names, self._writer.finish, self._writer.check
        for name in names:
            self._writer.require_free(name)
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ConfigError(f"log_name gives {twice[0]!r:.200} for several inputs. Give each its own name.")

    def add(self, rows: Sequence[int]) -> None:
        for name, count, stop in zip(self._names, rows, accumulate(rows), strict=True):
            if count:
                self._writer.add(name, stop - count, stop, {})
