"""Compaction: rewrites the shards that are small or edited, as plain ones."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import numpy as np

from objds.config import DataConfig
from objds.config.options import whole_number
from objds.editing.moving import Moves, shuffled_logs, tables_after
from objds.editing.session import EditSession
from objds.errors import ConfigError, IntegrityError
from objds.fetching.columns import Plan
from objds.fetching.storage import RowStorage
from objds.format.commit import APPEND, COMPACT, Change
from objds.format.edits import Compaction
from objds.format.entries import Shard
from objds.progress import progress_bar
from objds.store import DEFAULT_TIMEOUT
from objds.views.frames import shards_near_deleted_frames
from objds.views.logs import all_logs
from objds.views.view import View
from objds.write.batch import CheckedBatch, convert_batch
from objds.write.ingest.shards import Destination, ShardWriter
from objds.write.shuffling import Shuffler
from objds.write.uploader import Uploader

_ROW = ""  # No attribute has this name.


def compact(
    config: DataConfig,
    shuffle: bool = False,
    *,
    seed: int = 0,
    write_id: str | None = None,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> int:
    """Join small shards, and fold in added columns, updates and deletions. Other shards stay as they are.

    Args:
        config: The dataset. Its `max_object_size` is the size of the new shards.
        shuffle: Rewrite all rows in random order; whole logs, if it has logs. Rows wait in a temporary file.
        seed: The seed of the shuffle.
        write_id, single_writer, timeout, progress: As for `DataSaver`.

    Returns:
        The new version, or the latest if there was nothing to do.

    Example:
        >>> compact(config, shuffle=True)
    """
    if shuffle not in (True, False):
        raise ConfigError(f"shuffle is True or False, not {shuffle!r:.80}. For a seed, pass seed=.")
    seed = whole_number("seed", seed, 0, 2**128)
    session = EditSession(config, write_id, single_writer, timeout)
    source, to = session.opened, session.destination()
    runs, moves = list[tuple[range, list[Shard]]](), Moves.none(source.snapshot.rows)
    try:
        if not session.already_published:
            session.require_safe_store()
            everything = [range(len(source.snapshot.shards))] if source.snapshot.shards else []
            chosen = everything if shuffle else _runs_to_rewrite(source, to)
            rows = [range(source.shards.starts[run[0]], source.shards.ends[run[-1]]) for run in chosen]
            with progress_bar("Compacting", sum(map(len, rows)), progress, " rows") as bar:
                if shuffle and chosen:
                    shards, moves = _shuffled(source, to, seed, bar)
                    runs = [(chosen[0], shards)]
                else:
                    runs = [
                        (run, rewrite([View(source, some)], to, bar))
                        for run, some in zip(chosen, rows, strict=True)
                    ]
    except IntegrityError as error:
        session.explain(error)
        raise
    finally:
        session.close()

    def propose(latest: RowStorage) -> Change | None:
        if not runs:
            return None
        if any(change.writes and change.op != APPEND for change in session.since()):
            raise session.conflict("it was edited, compacted or replaced")
        uploader = Uploader(to.store, to.compressor, attempt=to.attempt)
        replaced = tuple((run.start, run.stop, len(shards)) for run, shards in runs)
        return session.change(
            COMPACT,
            schema=latest.snapshot.schema,
            shards=tuple(shard for _, shards in runs for shard in shards),
            tables=tuple(uploader.put_bytes(*table) for table in tables_after(latest, moves)),
            compaction=Compaction(replaced, latest.snapshot.contents.next_id, bool(shuffle)),
        )

    commit = session.publish(propose)
    return commit.version if commit else session.history.version


def rewrite(views: Iterable[View], to: Destination, bar: Any) -> list[Shard]:
    """Write the views' rows as plain shards."""
    writer = ShardWriter(to)
    for view in views:
        for _, batch in _batches(view):
            writer.add(batch)
            bar.update(batch.rows)
    return writer.finish()


def _batches(view: View) -> Iterator[tuple[np.ndarray, CheckedBatch]]:
    schema = view.storage.snapshot.schema
    videos = tuple(one for one in schema if one.datatype.needs_earlier_rows)
    for rows, columns in view.scan(Plan(view.storage.shards, schema), to_decode=False):
        named = {one.name: column for one, column in zip(schema, columns, strict=True)}
        named |= convert_batch({one.name: named[one.name] for one in videos}, videos).columns
        yield rows, CheckedBatch(len(rows), named)


def _shuffled(source: RowStorage, to: Destination, seed: int, bar: Any) -> tuple[list[Shard], Moves]:
    if all_logs(source).names:
        moves = shuffled_logs(source, seed)
        return rewrite((View(source, rows) for rows in moves.rows()), to, bar), moves
    if any(one.datatype.needs_earlier_rows for one in source.snapshot.schema):
        raise ConfigError(
            "Video frames are stored in their order, so only whole logs can be shuffled, and this dataset has none. "
            "Compact it without shuffle: loaders shuffle as they read."
        )
    writer, order, done = ShardWriter(to), np.empty(source.snapshot.rows, np.int64), 0
    with ExitStack() as cleanup:
        shuffler = Shuffler(seed, cleanup)
        for rows, batch in _batches(View(source)):
            shuffler(CheckedBatch(batch.rows, {**batch.columns, _ROW: rows}))
            bar.update(batch.rows // 2)
        for batch in shuffler.batches():
            order[done : done + batch.rows] = np.asarray(batch.columns.pop(_ROW))
            writer.add(batch)
            bar.update(batch.rows - batch.rows // 2)
            done += batch.rows
    return writer.finish(), Moves(order, np.broadcast_to(1, len(order)))


def _runs_to_rewrite(source: RowStorage, to: Destination) -> list[range]:
    """The ranges of shards that are edited or small. A lone small shard has no neighbour to join, and stays."""
    shards, edited = source.snapshot.shards, shards_near_deleted_frames(source, _edited_shards(source))
    small = [to.is_small(shard.values_size) and not shard.linked for shard in shards]
    groups = groupby(range(len(shards)), lambda number: bool(edited[number] or small[number]))
    runs = (list(numbers) for is_chosen, numbers in groups if is_chosen)
    return [range(run[0], run[-1] + 1) for run in runs if len(run) > 1 or edited[run[0]]]


def _edited_shards(source: RowStorage) -> np.ndarray:
    contents = source.snapshot.contents
    sizes = np.array([shard.rows for shard in contents.shards], np.int64)
    edited: np.ndarray = source.shards.ends - source.shards.starts < sizes
    for era, following in zip(contents.eras, [*contents.eras[1:], None], strict=False):
        edited[era.first : following.first if following else None] |= era.attributes != contents.attributes
    for attribute in contents.schema:
        edited |= source.edits_of(attribute)[1]
    return edited
