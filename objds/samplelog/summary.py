"""describe_log: what a log holds, from its commits alone."""

from typing import Any

from objds.config import DataConfig
from objds.samplelog.catalog import Catalog
from objds.samplelog.saves import EVAL, TRAIN
from objds.store import DEFAULT_TIMEOUT


def describe_log(config: DataConfig, *, timeout: float = DEFAULT_TIMEOUT) -> dict[str, Any]:
    """The sizes, columns and steps of a log, as plain JSON values."""
    catalog = Catalog.of(config, timeout)
    return {
        "batch_size": catalog.epoch_sizes.batch_size,
        "n_samples_per_epoch": catalog.epoch_sizes.n_samples_per_epoch,
        "n_batches_per_epoch": catalog.epoch_sizes.n_batches_per_epoch,
        **{part: _describe_part(catalog, part) for part in (TRAIN, EVAL)},
    }


def _describe_part(catalog: Catalog, part: str) -> dict[str, Any]:
    shards = [shard for shard in catalog.shards if shard.source.part == part]
    return {
        "columns": [
            {"name": column.name, "type": column.type, "shape": list(column.shape)}
            for column in sorted(catalog.columns[part].values())
        ],
        "saves": sum(shard.entry.rows for shard in shards),
        "first_step": min((shard.first_step for shard in shards), default=None),
        "last_step": max((shard.last_step for shard in shards), default=None),
        "world_sizes": sorted({shard.source.ranks.world_size for shard in shards}),
    }
