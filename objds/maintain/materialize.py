"""Copying a dataset's latest version with the rows of its linked shards, so that it needs no sources."""

from itertools import count

from objds.config import DataConfig
from objds.editing.compaction import rewrite
from objds.editing.moving import Moves, log_tables, tables_after
from objds.editing.session import ranged_source
from objds.errors import ConflictError
from objds.format import keys
from objds.format.arrays import stored_arrays
from objds.format.commit import APPEND, COMPACT, DATASET, Change
from objds.format.digest import digest_of
from objds.format.edits import Compaction
from objds.format.entries import Shard, StoredFile
from objds.format.history import History
from objds.format.layout import Linked
from objds.format.links.chunks import ChunkReader
from objds.format.numbering import IDS
from objds.format.publish import publish, require_create_if_absent, require_writable
from objds.format.shard_writer import encode_shard
from objds.format.snapshot import snapshot_of
from objds.maintain.copy import Copied, checked_contents, require_fitting_name, require_unused
from objds.maintain.inventory import Amount
from objds.progress import progress_bar
from objds.store import DEFAULT_TIMEOUT
from objds.views.view import View
from objds.write.ingest.shards import Destination


def materialize_dataset(
    source: DataConfig,
    destination: DataConfig,
    *,
    workers: int | None = None,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Copied:
    """The copy is a new dataset of one version, with the same rows. Edits are folded in."""
    original, store = source.history(timeout), destination.store(timeout)
    snapshot, sources = snapshot_of(original), source.sources(timeout)
    store.single_writer = single_writer
    require_writable(original, DATASET)
    require_fitting_name(original, store)
    sources.require_allowed(snapshot.shards)
    store.prepare()
    copy, write_id = History(store).update(), f"materialize {original.commits[-1].digest}"
    if write_id in copy.write_ids:
        return Copied(copy.version, 0, Amount(0, 0), Amount.of(copy.write_ids[write_id].change.objects))
    _require_new(copy)
    require_unused(store)
    if not single_writer:
        require_create_if_absent(store)
    attempt, arrays = keys.new_id(), stored_arrays(snapshot.schema)

    def bring(numbered: tuple[int, Shard]) -> Shard:
        key, shard = keys.shard_key(attempt, numbered[0]), numbered[1]
        with checked_contents(original.store, shard) as stored:
            parts = [stored]
            if shard.linked:
                index = Linked(shard, arrays, original.store.url(shard.key)).table(
                    stored[shard.table_offset :]
                )
                data = Linked.values(index, ChunkReader(original.store, sources))
                shard, parts = encode_shard(key, shard.rows, arrays, data, snapshot.compressor, True)
            store.put(key, parts)
        return shard._replace(key=key)

    rows, is_edited = ranged_source(original.store, snapshot, sources), snapshot.contents.is_edited
    shards: list[Shard] = []
    with progress_bar("Copying", snapshot.rows, None, " rows") as bar:
        if is_edited:
            to = Destination(
                store, snapshot.schema, snapshot.compressor, destination.max_object_size, attempt
            )
            shards = rewrite([View(rows)], to, bar)
        numbered = enumerate(() if is_edited else snapshot.shards)
        for shard in store.traffic.uploads(workers).each(bring, numbered, lambda one: one[1].values_size):
            shards.append(shard)
            bar.update(shard.rows)
    # Only a compaction can give rows their ids, and with them the gaps that windows must not span.
    keeps_ids = is_edited or any(file.name == IDS for _, file in snapshot.tables)
    compaction = Compaction(((0, 0, len(shards)),), snapshot.contents.next_id, False) if keeps_ids else None
    new_keys, files, tables = (keys.file_key(attempt, number) for number in count()), [], []
    for file in snapshot.files.values():
        files.append(file._replace(key=next(new_keys)))
        with checked_contents(original.store, file) as stored:
            store.put(files[-1].key, [stored])
    for name, raw in (tables_after if keeps_ids else log_tables)(rows, Moves.none(snapshot.rows)):
        tables.append(StoredFile(name, next(new_keys), len(raw), digest_of([raw])))
        store.put(tables[-1].key, [raw])
    change = Change(
        op=COMPACT if keeps_ids else APPEND,
        attempt=attempt,
        write_id=write_id,
        name=snapshot.name,
        additional=snapshot.additional,
        schema=snapshot.schema,
        compressor=snapshot.compressor,
        shards=tuple(shards),
        files=tuple(files),
        tables=tuple(tables),
        compaction=compaction,
    )

    def propose(history: History) -> Change:
        if write_id not in history.write_ids:
            _require_new(history)
        return change

    publish(copy, propose)
    return Copied(copy.version, 1, Amount.of(change.objects), Amount(0, 0))


def _require_new(copy: History) -> None:
    if copy.described_by is not None:
        raise ConflictError(
            f"{copy.store.url()} holds a dataset already, and --materialize makes a new one. Copy to another "
            "name, or `objds rm` the destination first."
        )
