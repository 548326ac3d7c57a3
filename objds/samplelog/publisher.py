"""Creates a log, and turns parcels of saves into its shards and commits."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from objds.config import DataConfig
from objds.format import keys
from objds.format.commit import APPEND, SAMPLE_LOG, Change
from objds.format.entries import Shard
from objds.format.history import History
from objds.format.publish import publish, require_create_if_absent, require_writable
from objds.samplelog.catalog import Catalog
from objds.samplelog.saves import Save
from objds.samplelog.sizes import EpochSizes
from objds.samplelog.stored import encode_saves


@dataclass(eq=False)
class Parcel:
    """Saves that one commit will publish."""

    due: float
    by_step: defaultdict[tuple[str, int], list[Save]] = field(default_factory=lambda: defaultdict(list))
    size: int = 0
    attempt: str = field(default_factory=keys.new_id)
    uploaded: list[Shard] | None = None


def create_log(config: DataConfig, history: History, epoch_sizes: EpochSizes, single_writer: bool) -> None:
    """Publish a log's first commit, unless another rank is quicker."""
    history.store.prepare()
    history.store.single_writer = single_writer
    if not single_writer:
        require_create_if_absent(history.store)
    change = _change(config, history, epoch_sizes, keys.new_id(), ())
    publish(history, lambda latest: None if latest.described_by else change)


class Publisher:
    """Uploads and commits parcels. It is not thread-safe."""

    def __init__(self, config: DataConfig, catalog: Catalog, trust_store: bool) -> None:
        self._config, self._catalog, self._trust_store = config, catalog, trust_store
        catalog.store.single_writer = trust_store
        # Its own history, so that reads need not wait while a commit is under way.
        self._history = History(catalog.store)
        vars(self._history).update(
            {
                name: copy.copy(value) if isinstance(value, list | dict | set) else value
                for name, value in vars(catalog.history).items()
            }
        )

    def send(self, parcel: Parcel) -> None:
        """Publish a parcel. It may be called again after any failure, and publishes at most once."""
        history = self._history
        if parcel.uploaded is not None and parcel.attempt in history.update().retired_attempts:
            parcel.attempt, parcel.uploaded = keys.new_id(), None
        if parcel.uploaded is None:
            require_writable(history, SAMPLE_LOG)
            if not self._trust_store:
                require_create_if_absent(history.store)
                self._trust_store = True
            parcel.uploaded = self._upload(parcel)
        change = _change(self._config, history, self._catalog.epoch_sizes, parcel.attempt, parcel.uploaded)
        publish(history, lambda _: change)
        self._catalog.take_in(history.commits)

    def _upload(self, parcel: Parcel) -> list[Shard]:
        parcel.attempt = keys.new_id()  # An earlier try may have left objects, which are never rewritten.
        alike = defaultdict(list)
        for save in itertools.chain.from_iterable(parcel.by_step.values()):
            alike[save.source].append(save)
        new_keys = (keys.shard_key(parcel.attempt, number) for number in itertools.count())
        shards = []
        for saves in alike.values():
            for shard, parts in encode_saves(
                saves, new_keys, self._config.max_object_size, self._config.compressor
            ):
                self._history.store.put(shard.key, parts)
                shards.append(shard)
        return shards


def _change(
    config: DataConfig, history: History, epoch_sizes: EpochSizes, attempt: str, shards: Sequence[Shard]
) -> Change:
    name, additional = config.identity(history)
    return Change(
        op=APPEND,
        kind=SAMPLE_LOG,
        attempt=attempt,
        name=name,
        additional=additional,
        compressor=config.compressor,
        shards=tuple(shards),
        extra={"layout": asdict(epoch_sizes)},
    )
