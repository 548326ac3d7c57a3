"""Deals planned shards to the workers of one of ingest's engines, and skips those that an earlier run stored."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from objds.format.entries import Shard
from objds.importers.linking.cutting import PlannedShard
from objds.importers.linking.tasks import IndexShards
from objds.write.ingest.records import IngestRecord
from objds.write.ingest.schedule import Engine, run_tasks

_SHARDS_PER_TASK = 4
_RETRIES = 2


def index_all(
    plans: Iterator[PlannedShard], finished: Sequence[IngestRecord], engine: Engine, bar: Any
) -> list[Shard]:
    """Plans are made as workers fall idle, so that copied values don't pile up."""
    done, starts = {piece.start: piece.shards for piece in finished}, [0]

    def tasks() -> Iterator[IndexShards]:
        while some := list(islice(plans, _SHARDS_PER_TASK)):
            if [shard.rows for shard in done.get(starts[-1], ())] == [plan.rows for plan in some]:
                bar.update(sum(plan.rows for plan in some))
            else:
                yield IndexShards(starts[-1], some)
            starts.append(starts[-1] + len(some))

    for task, shards in run_tasks(engine, tasks(), _RETRIES, "linked", "; what is finished is kept"):
        done[task.start] = shards
        bar.update(sum(shard.rows for shard in shards))
    return [shard for start in starts[:-1] for shard in done[start]]
