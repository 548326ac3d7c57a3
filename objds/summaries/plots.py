"""Small plots, as HTML and SVG."""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from objds.amounts import number_text, share_text
from objds.summaries.figures import Figures
from objds.summaries.markup import cut, tag

MOST_BARS = 12
_TOWERING = 4
_LINE_POINTS = 100


def histogram_plot(figures: Figures, subject: str) -> Element | None:
    if not figures.histogram or figures.low >= figures.high:
        return None
    counts, width = figures.histogram.counts, Fraction(2) ** figures.histogram.exponent
    tallest, second, *_ = *heapq.nlargest(2, counts.values()), 0
    # A background or a padding value would flatten all the other bars.
    top = 2 * second if tallest > _TOWERING * second > 0 else tallest
    bars = []
    for place in range(min(counts), max(counts) + 1):
        whole = isinstance(figures.low, int)
        low = max(place * width, Fraction(figures.low))
        high = min((place + 1) * width - whole, Fraction(figures.high))
        ends = dict.fromkeys(number_text(int(end) if whole else float(end)) for end in (low, high))
        height = max(2, min(100, 100 * counts[place] / top)) if counts[place] else 0
        bar = tag("i.cut" if counts[place] > top else "i", style=f"height:{height:.1f}%")
        bars.append(tag("span", bar, title=f"{' to '.join(ends)}: {counts[place]:,}"))
    if top < tallest:
        subject += f"; the pale bar holds {share_text(tallest, figures.finite)}"
    axis = [tag("span", text) for text in (number_text(figures.low), subject, number_text(figures.high))]
    return tag("div.plot", tag("div.histogram", *bars), tag("div.axis", *axis))


def class_plot(classes: Sequence[dict[str, Any]]) -> Element:
    """A bar for each class in order or, if there are many, for the commonest and the rarest."""
    total, most = sum(one["count"] for one in classes), max(1, *(one["count"] for one in classes))

    def bar(one: dict[str, Any]) -> Element:
        name = str(one["value"]) if one["name"] is None else one["name"]
        return tag(
            "div",
            tag("span.name", cut(name, 80) or '""'),
            tag("span.track", tag("i", style=f"width:{100 * one['count'] / most:.1f}%")),
            tag("span.share", share_text(one["count"], total)),
            title=f"{cut(name, 300)}: {one['count']:,}",
        )

    if len(classes) <= MOST_BARS:
        return tag("div.classes", *map(bar, classes))
    ranked = sorted(classes, key=lambda one: -one["count"])
    first, between, last = ranked[: MOST_BARS - 4], ranked[MOST_BARS - 4 : -3], ranked[-3:]
    return tag("div.classes", *map(bar, first), tag("p.quiet", f"{len(between):,} more"), *map(bar, last))


def line_plot(values: np.ndarray) -> Element | None:
    """A signal's outline: the lowest and the highest value of each stretch, so that no spike is lost."""
    starts = np.linspace(0, len(values), min(len(values), _LINE_POINTS), endpoint=False).astype(int)
    values = unit_range(values)
    ends = np.stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)], axis=1)
    points = [f"{x},{100 - 100 * y:.0f}" for x, pair in enumerate(ends.tolist()) for y in pair if y == y]
    line = tag("polyline", points=" ".join(dict.fromkeys(points)))
    box = f"0 -4 {len(starts) - 1} 108"
    return tag("svg.line", line, viewBox=box, preserveAspectRatio="none") if points else None


def unit_range(values: np.ndarray) -> np.ndarray:
    """The values rescaled so that the finite ones run from 0 to 1. The others become NaN."""
    halves = np.where(np.isfinite(values), values.astype(float) / 2, np.nan)  # A range may overflow.
    low, high = np.fmin.reduce(halves, axis=None), np.fmax.reduce(halves, axis=None)
    stretched: np.ndarray = (halves - low) / (high - low) if high > low else halves * 0
    return stretched
