"""Some rows' values as parts of a page: cards if they have pictures, and a table if not."""

from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from objds.datatypes.previews import SHOWN_LETTERS, Code, Pixels, Preview, Prose, Sound
from objds.fetching.columns import Plan
from objds.loading.stages.decode import ragged_values
from objds.summaries.clips import clip
from objds.summaries.markup import cut, tag
from objds.summaries.pictures import data_url, picture
from objds.summaries.plots import line_plot
from objds.summaries.summaries import Summary
from objds.views.view import View

_SHOWN_NUMBERS = 8
_LEAST_LINE_VALUES = 16


def rows_section(rows: View, among: View, summaries: Sequence[Summary], pictures: bool) -> Element:
    """The page's section of example rows. `rows` is a subset of the view `among`."""
    names = [summary.attribute.name for summary in summaries]
    found: list[tuple[int, list[Element]]] = []
    for global_rows, columns in rows.scan(Plan(rows.storage.shards, [one.attribute for one in summaries])):
        cells = [_cells(*pair, global_rows, among, pictures) for pair in zip(summaries, columns, strict=True)]
        found += [(row, some) for row, *some in zip(global_rows.tolist(), *cells, strict=True)]
    if pictures:
        return tag("div.grid", *(_card(row, cells, summaries) for row, cells in found))
    head = tag("tr", tag("th", "row"), *(tag("th", name) for name in names))
    lines = [tag("tr", tag("td.quiet", str(row)), *(tag("td", one) for one in cells)) for row, cells in found]
    return tag("div.table", tag("table", tag("thead", head), tag("tbody", *lines)))


def _card(row: int, cells: Sequence[Element], summaries: Sequence[Summary]) -> Element:
    pictures, labels, others = [], list[Element](), []
    for cell, summary in zip(cells, summaries, strict=True):
        if summary.attribute.datatype.looks_like_picture:
            pictures.append(cell)
        elif summary.names and not labels:
            labels.append(cell)
        else:
            others.append(tag("div.field", tag("span.quiet", summary.attribute.name), cell))
    heading = tag("div.heading", *labels, tag("span.quiet", f"#{row}"))
    return tag("figure", tag("div.pictures", *pictures), tag("figcaption", heading, *others))


def _cells(summary: Summary, column: Any, rows: np.ndarray, among: View, pictures: bool) -> Iterator[Element]:
    attribute = summary.attribute
    if attribute.datatype.needs_earlier_rows:
        yield from (clip(among, attribute, row) for row in rows.tolist())
        return
    for raw in ragged_values(column, attribute, rows, decode=False) if attribute.varies else column:
        try:
            preview = attribute.datatype.preview(raw)
        except (MemoryError, ImportError):
            raise
        except Exception:  # Decoders raise many kinds.
            yield tag("span.warning", "doesn't decode")
        else:
            yield _cell(np.asarray(raw) if isinstance(preview, Pixels) and not pictures else preview, summary)


def _cell(preview: Preview, summary: Summary) -> Element:
    match preview:
        case Prose(text):
            return tag("span.text", cut(text, SHOWN_LETTERS), dir="auto")
        case Code(text, note):
            code = tag("code", cut(text, SHOWN_LETTERS))
            return tag("span", code, " ", tag("span.quiet", note)) if note else code
        case Pixels(pixels, shape, is_flat):
            return picture(pixels, f"{summary.attribute.name} {shape}", is_flat)
        case Sound(samples, mp3, note):
            player = tag("audio", src=data_url("audio/mpeg", mp3), controls="")
            return tag(
                "div.sound", player, line_plot(samples) if len(samples) else None, tag("span.quiet", note)
            )
    return _array(preview, summary)


def _array(array: np.ndarray, summary: Summary) -> Element:
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    shape = tag("span.quiet", f" {array.shape}")
    is_signal = array.ndim == 1 and len(array) >= _LEAST_LINE_VALUES
    if is_signal and (array.dtype.kind == "f" or array.dtype == np.int16):  # int16 is usually sound.
        line = line_plot(array)
        if line is not None:
            return tag("span", line, shape)
    items = [_item(item, summary) for item in array.flat[:_SHOWN_NUMBERS]]
    if summary.attribute.shape in ((), (1,)):
        return tag("b" if summary.names else "span", items[0], title=items[0])
    listed = f"[{', '.join(items)}{', …' * (array.size > _SHOWN_NUMBERS)}]"
    return tag("span", listed, shape if array.ndim > 1 or array.size > _SHOWN_NUMBERS else None)


def _item(item: Any, summary: Summary) -> str:
    if isinstance(item, bytes):
        return cut(item.decode(errors="backslashreplace"), SHOWN_LETTERS)
    if item.dtype.kind in "fc":
        return f"{item.item():.6g}"
    return cut(summary.name_of(item) or str(item), SHOWN_LETTERS)
