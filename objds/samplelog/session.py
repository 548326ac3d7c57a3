"""One process's use of a log: what is stored, and what this process has yet to send."""

import threading
import time
import weakref
from collections.abc import Sequence

from objds.config import DataConfig
from objds.errors import DataError, SchemaError
from objds.format import keys
from objds.process import PerProcess
from objds.samplelog.catalog import Catalog
from objds.samplelog.outbox import Outbox
from objds.samplelog.publisher import Publisher
from objds.samplelog.saves import EVAL, TRAIN, Column, Save, SaveOrigin
from objds.samplelog.stored import MAX_STAMP, schema_of
from objds.samplelog.winners import training_pieces
from objds.schema import parse_schema


class _Shared:
    """State shared by a process's logs at one location, so that each sees the others' saves."""

    def __init__(self) -> None:
        self.saving = threading.Lock()
        self.last_stamp = 0
        self.columns: dict[str, dict[str, Column]] = {TRAIN: {}, EVAL: {}}
        self.sessions: tuple[weakref.ref[LogSession], ...] = ()


_places: PerProcess[weakref.WeakValueDictionary[tuple[str, str], _Shared]] = PerProcess()
_joining: PerProcess[threading.Lock] = PerProcess()


class LogSession:
    def __init__(
        self, config: DataConfig, catalog: Catalog, flush_interval: float, trust_store: bool
    ) -> None:
        self.catalog = catalog
        self._publisher = Publisher(config, catalog, trust_store)
        # The outbox holds on to this session while it has saves, even if the user drops the log.
        self.outbox = Outbox(
            lambda parcel: self._publisher.send(parcel),
            config.max_object_size,
            flush_interval,
            catalog.store.url(),
        )
        self._writer = keys.new_id()
        self._evaluating: tuple[int, tuple[Column, ...]] | None = None
        place = catalog.store.identity, catalog.history.commits[0].dataset_id
        with _joining.get(threading.Lock):
            shared = self._shared = _places.get(weakref.WeakValueDictionary).setdefault(place, _Shared())
            shared.sessions = (*(one for one in shared.sessions if one() is not None), weakref.ref(self))

    def columns(self, part: str) -> dict[str, Column]:
        return self._shared.columns[part] | self.catalog.columns[part]

    def saves(self, part: str, steps: range) -> list[Save]:
        """The saves of these steps that anyone has flushed, or that this process has made."""
        # In this order a save that is being published is found at least once.
        unsent = self._unsent(part, steps)
        self.catalog.refresh()
        return _once(unsent, self.catalog.saves(part, steps))

    def add(self, saves: Sequence[Save]) -> None:
        """Take saves of one source and consecutive steps: all of them, or none."""
        self.outbox.make_room()
        source, shared = saves[0].source, self._shared
        with shared.saving:
            if source.part == TRAIN:
                self._check_lengths(saves)
            else:
                self._check_same_columns(saves[0])
            self._check_types(source)
            # Past all that was seen, so that a resumed job wins even on a machine whose clock is behind.
            seen = max(shared.last_stamp, self.catalog.last_stamp)
            shared.last_stamp = min(max(time.time_ns(), seen + 1), MAX_STAMP)
            for save in saves:
                save.stamp, save.writer = shared.last_stamp, self._writer
            self.outbox.add(saves)
            if source.part == EVAL:
                self._evaluating = saves[0].step, source.columns

    def _unsent(self, part: str, steps: range) -> list[Save]:
        sessions = [session for one in self._shared.sessions if (session := one()) is not None]
        return [save for session in sessions for save in session.outbox.unsent(part, steps)]

    def _check_types(self, source: SaveOrigin) -> None:
        known = self.columns(source.part)
        for column in source.columns:
            if known.get(column.name, column) != column:
                raise DataError(
                    f"Column {column.name!r} holds {known[column.name]}, and {column} was given. Convert it, or "
                    "save it under another name. Nothing was saved."
                )
        if new := {column.name: column for column in source.columns if column.name not in known}:
            try:
                parse_schema(schema_of(list((known | new).values())))
            except SchemaError as error:
                raise DataError(f"Columns {sorted(new)} can't be added: {error} Nothing was saved.") from None
            self._shared.columns[source.part] = self._shared.columns[source.part] | new

    def _check_lengths(self, saves: Sequence[Save]) -> None:
        steps, ranks = range(saves[0].step, saves[-1].step + 1), saves[0].source.ranks
        earlier = self._unsent(TRAIN, steps)
        if steps.start <= self.catalog.last_step(TRAIN, ranks):
            earlier = _once(earlier, self.catalog.saves(TRAIN, steps, ranks))
        # The first look usually makes no request, but misses what has superseded this rank's saves.
        if _clash(saves, earlier) and (clash := _clash(saves, self.saves(TRAIN, steps))):
            raise DataError(clash)

    def _check_same_columns(self, save: Save) -> None:
        if self._evaluating == (save.step, save.source.columns):
            return
        if earlier := self.saves(EVAL, range(save.step, save.step + 1)):
            first = min(earlier, key=lambda one: (one.stamp, one.writer))
            stored, given = ({column.name for column in one.source.columns} for one in (first, save))
            faults = [
                f"{label} {sorted(names)}"
                for label, names in (("missing", stored - given), ("extra", given - stored))
                if names
            ]
            if faults:
                raise DataError(
                    f"Evaluation columns {' and '.join(faults)}: the records of step {save.step} have "
                    f"{sorted(stored)}. Nothing was saved."
                )


def _once(unsent: list[Save], stored: list[Save]) -> list[Save]:
    at_hand = {(save.writer, save.stamp) for save in unsent}
    return unsent + [save for save in stored if (save.writer, save.stamp) not in at_hand]


def _clash(saves: Sequence[Save], earlier: Sequence[Save]) -> str | None:
    """Why new saves conflict with the earlier columns of their batches, or None if they don't."""
    ranks = saves[0].source.ranks
    for piece in training_pieces(earlier):
        save = saves[piece.step - saves[0].step]
        kept = [
            name
            for name, old in piece.columns.items()
            if old.source.ranks == ranks and name not in save.values
        ]
        if kept and piece.rows != save.rows:
            return (
                f"Step {piece.step} has {piece.rows} rows of {kept}, and {save.rows} rows of {list(save.values)} "
                "were given. To change a batch's length, save all its columns at once. Nothing was saved."
            )
    return None
