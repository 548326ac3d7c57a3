"""One pass over some rows, or over a sample of them, that sums up each attribute."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.progress import progress_bar
from objds.read.looking.labels import usable_classes
from objds.read.looking.pieces import bounded_pieces
from objds.read.looking.summaries import MOST_CHANNELS, Summary, has_channels
from objds.schema import MAX_DIMENSIONS, DataAttribute

if TYPE_CHECKING:
    from objds.read.rows import Rows


def describe_rows(rows: "Rows", sample: int | None, seed: int, channel_axis: int | None) -> dict[str, Any]:
    if channel_axis is not None:
        channel_axis = whole_number("channel_axis", channel_axis, -MAX_DIMENSIONS, MAX_DIMENSIONS - 1)
        if not any(has_channels(attribute, channel_axis) for attribute in rows.attributes):
            shapes = {attribute.name: attribute.shape for attribute in rows.attributes}
            raise ConfigError(
                f"No attribute has numbers with a fixed size of up to {MOST_CHANNELS:,} along axis "
                f"{channel_axis} of a row. Their shapes are {shapes!r:.400}."
            )
    chosen = rows if sample is None else sampled(rows, whole_number("sample", sample), seed)
    summaries = summarize(chosen, rows.attributes, channel_axis)
    return {
        "rows": len(rows),
        "rows_read": len(chosen),
        "attributes": {summary.attribute.name: summary.to_dict() for summary in summaries},
    }


def sampled(rows: "Rows", count: int, seed: int) -> "Rows":
    """A view of so many different rows, each as likely as any other, in their order."""
    random = np.random.default_rng(whole_number("seed", seed, 0))
    return rows if count >= len(rows) else rows.select(np.sort(random.choice(len(rows), count, False)))


def summarize(
    rows: "Rows",
    attributes: Sequence[DataAttribute],
    channel_axis: int | None = None,
    histograms: bool = False,
) -> list[Summary]:
    source = rows.view.source
    classes = usable_classes(source)
    summaries = [Summary(one, classes.get(one.name, ()), channel_axis, histograms) for one in attributes]
    for values in (False, True):
        if not (some := [summary for summary in summaries if summary.needs_values == values]):
            continue
        plan = rows._plan_for([summary.attribute.name for summary in some], values)
        with progress_bar("Describing", len(rows), source.options.progress, unit=" rows") as bar:
            for global_rows, columns in bounded_pieces(rows, plan) if values else rows._scan(plan):
                for summary, column in zip(some, columns, strict=True):
                    summary.add(column, global_rows)
                bar.update(len(global_rows))
    return summaries
