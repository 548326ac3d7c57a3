"""One pass over some rows, or over a sample of them, that sums up each attribute."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from objds.checks import whole_number
from objds.datatypes.shapes import MAX_DIMENSIONS
from objds.errors import ConfigError
from objds.fetching.columns import Plan
from objds.progress import progress_bar
from objds.schema import DataAttribute
from objds.summaries.labels import usable_classes
from objds.summaries.summaries import MOST_CHANNELS, Summary, has_channels
from objds.views.view import View

_QUANTILE_VALUES = 2**20


def describe_rows(
    rows: View, attributes: Sequence[DataAttribute], sample: int | None, seed: int, channel_axis: int | None
) -> dict[str, Any]:
    if channel_axis is not None:
        channel_axis = whole_number("channel_axis", channel_axis, -MAX_DIMENSIONS, MAX_DIMENSIONS - 1)
        if not any(has_channels(attribute, channel_axis) for attribute in attributes):
            shapes = {attribute.name: attribute.shape for attribute in attributes}
            raise ConfigError(
                f"No attribute has numbers with a fixed size of up to {MOST_CHANNELS:,} along axis "
                f"{channel_axis} of a row. Their shapes are {shapes!r:.400}."
            )
    chosen = rows if sample is None else sampled(rows, whole_number("sample", sample), seed)
    summaries = summarize(chosen, attributes, channel_axis)
    return {
        "rows": len(rows),
        "rows_read": len(chosen),
        "attributes": {summary.attribute.name: summary.to_dict() for summary in summaries},
    }


def sampled(rows: View, count: int, seed: int) -> View:
    """A uniform sample of `count` distinct rows, as a view in their original order."""
    random = np.random.default_rng(whole_number("seed", seed, 0))
    return rows if count >= len(rows) else rows.select(np.sort(random.choice(len(rows), count, False)))


def summarize(
    rows: View,
    attributes: Sequence[DataAttribute],
    channel_axis: int | None = None,
    histograms: bool = False,
) -> list[Summary]:
    source = rows.storage
    classes = usable_classes(source)
    room = _QUANTILE_VALUES // max(len(attributes), 1)
    summaries = [
        Summary(one, classes.get(one.name, ()), channel_axis, histograms, room) for one in attributes
    ]
    for values in (False, True):
        if not (some := [summary for summary in summaries if summary.needs_values == values]):
            continue
        plan = Plan(source.shards, [summary.attribute for summary in some], values)
        with progress_bar("Describing", len(rows), source.options.progress, unit=" rows") as bar:
            for global_rows, columns in rows.scan(plan):
                for summary, column in zip(some, columns, strict=True):
                    summary.add(column, global_rows)
                bar.update(len(global_rows))
    return summaries
