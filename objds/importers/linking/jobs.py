"""Deals planned shards to the workers of one of ingest's engines, and skips those that an earlier run stored."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from objds.errors import IngestError
from objds.format.entries import Shard
from objds.importers.linking.cutting import Plan
from objds.importers.linking.tasks import IndexShards
from objds.write.ingest.records import Piece
from objds.write.ingest.schedule import Engine
from objds.write.ingest.tasks import Died, Failure

_SHARDS_PER_TASK = 4
_RETRIES = 2


def index_all(plans: Iterator[Plan], finished: Sequence[Piece], engine: Engine, bar: Any) -> list[Shard]:
    """Plans are made as workers fall idle, so that copied values don't pile up."""
    done = {piece.start: piece.shards for piece in finished}
    deaths = Counter[int]()

    def collect() -> None:
        for task, result in engine.finished():
            if isinstance(result, Failure):
                raise result.error()
            if not isinstance(result, Died):
                done[task.start] = result
                bar.update(sum(shard.rows for shard in result))
                continue
            deaths[task.start] += 1
            if deaths[task.start] > _RETRIES:
                raise IngestError(
                    f"A worker {result.how} while it linked, so nothing was published. Run it again, with fewer "
                    "workers if memory is short; what is finished is kept."
                )
            engine.submit(task)

    starts = [0]
    while some := list(islice(plans, _SHARDS_PER_TASK)):
        if [shard.rows for shard in done.get(starts[-1], ())] == [plan.rows for plan in some]:
            bar.update(sum(plan.rows for plan in some))
        else:
            while engine.running >= engine.workers:
                collect()
            engine.submit(IndexShards(starts[-1], some))
        starts.append(starts[-1] + len(some))
    while engine.running:
        collect()
    return [shard for start in starts[:-1] for shard in done[start]]
