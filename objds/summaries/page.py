"""One self-contained page about a dataset: its attributes, their figures, and some rows."""

import os
from collections.abc import Sequence
from importlib import resources, util
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from objds.amounts import counted, number_text, size_text
from objds.checks import whole_number
from objds.errors import ConfigError, install_line
from objds.fetching.columns import Plan
from objds.schema import DataAttribute
from objds.store.new_file import new_file
from objds.summaries.cells import rows_section
from objds.summaries.description import sampled, summarize
from objds.summaries.markup import tag
from objds.summaries.plots import MOST_BARS, class_plot, histogram_plot
from objds.summaries.summaries import Summary
from objds.views.view import View

MOST_ROWS = 1000
_DEFAULT_ROWS, _DEFAULT_CLIPS = 48, 12
_MOST_ATTRIBUTES = 64
_SAMPLE_ROWS = 2000
_SAMPLE_FRAMES = 200
_SAMPLE_BYTES = 64 * 2**20
_SAMPLE_VALUES = 8000  # The most values to sample. Each costs a request.
_DECODED_PER_STORED_BYTE = 4
_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"


class Page:
    """What `show()` returns. A notebook displays it, `html` is its text, and `save(path)` writes it."""

    def __init__(self, html: str) -> None:
        self.html = html

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a local file, as in `reader.show().save("page.html")`. It replaces one there."""
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ConfigError(f"A page is saved to a local file that ends in .html, not {os.fspath(path)!r}.")
        with new_file(path, overwrite=True) as temporary:
            temporary.write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        # The frame keeps the notebook's styles out, and its typesetting of $...$ away from stored text.
        style = "width:100%;height:720px;border:0;resize:vertical"
        return _html(tag("iframe", srcdoc=self.html, sandbox="", style=style))

    def __repr__(self) -> str:
        return f"<Page of {size_text(len(self.html))}: display it in a notebook, or save('page.html')>"


def page_of(
    rows: View, every: Sequence[DataAttribute], shown: int | None, sample: int | None, seed: int
) -> Page:
    attributes = every[:_MOST_ATTRIBUTES]
    usual = _DEFAULT_CLIPS if any(one.datatype.needs_earlier_rows for one in attributes) else _DEFAULT_ROWS
    affordable = _affordable_rows(rows, attributes)
    shown = min(usual, affordable) if shown is None else whole_number("rows", shown, 0, MOST_ROWS)
    measured = sampled(rows, affordable if sample is None else whole_number("sample", sample), seed)
    summaries = summarize(measured, attributes, histograms=True)
    notes = []
    if len(attributes) < len(every):
        notes.append(f"These are the first {len(attributes)} attributes. Choose others with -c or columns=.")
    pictures = any(one.datatype.looks_like_picture for one in attributes)
    if pictures and not util.find_spec("PIL"):
        pictures = False
        notes.append(f"To see arrays as pictures: {install_line('image')}")
    body = [
        _header(rows, len(every)),
        *(tag("p.warning", note) for note in notes),
        _heading("Attributes", measured, rows),
        tag("div.attributes", *map(_attribute, summaries)),
    ]
    if len(chosen := sampled(rows, shown, seed)):
        body += [_heading("Rows", chosen, rows), rows_section(chosen, rows, summaries, pictures)]
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", rows.storage.snapshot.name),
        tag("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    return Page("<!doctype html>\n" + _html(tag("html", head, tag("body", *body), lang="en")))


def _affordable_rows(rows: View, attributes: Sequence[DataAttribute]) -> int:
    """How many rows to sample: all of a small dataset, else as many as can be read in seconds."""
    snapshot = rows.storage.snapshot
    shards = rows.storage.shards
    size = int(shards.row_bytes @ (shards.ends - shards.starts))
    if any(attribute.datatype.needs_earlier_rows for attribute in attributes):
        return min(len(rows), _SAMPLE_FRAMES)
    if any(attribute.datatype.is_media for attribute in attributes):
        size *= _DECODED_PER_STORED_BYTE
    elif size <= _SAMPLE_BYTES:
        return len(rows)
    plan = Plan(rows.storage.shards, attributes)
    row_bytes = size // max(snapshot.rows, 1) if plan.varies else plan.row_bytes
    return max(1, min(_SAMPLE_ROWS, _SAMPLE_VALUES // len(attributes), _SAMPLE_BYTES // max(row_bytes, 1)))


def _header(rows: View, attributes: int) -> Element:
    source = rows.storage
    snapshot = source.snapshot
    facts = {
        "rows" if len(rows) == snapshot.rows else f"of {snapshot.rows:,} rows": f"{len(rows):,}",
        "attributes": f"{attributes:,}",
        "stored": size_text(sum(shard.size for shard in rows.storage.stored.entries)),
        "shards": f"{len(snapshot.shards):,}",
        "version": str(snapshot.version),
    }
    title = tag("div", tag("h1", snapshot.name), tag("p.quiet", source.store.url()))
    return tag("header", title, _facts(facts))


def _heading(title: str, chosen: View, rows: View) -> Element:
    extent = f"all {counted(len(rows), 'row')}" if chosen is rows else counted(len(chosen), "random row")
    return tag("h2", title, " ", tag("span.quiet", extent))


def _attribute(summary: Summary) -> Element:
    attribute, values, lengths = summary.attribute, summary.values, summary.lengths
    kind = attribute.type + f"[{attribute.itemsize}]" * bool(attribute.itemsize)
    form = f"{kind} {attribute.shape}" if attribute.shape else kind
    parts: list[Element | None] = [tag("h3", tag("span", attribute.name), tag("code", form))]
    classes = summary.classes()
    repeats = 2 * len(classes) <= sum(one["count"] for one in classes)
    if summary.names or (classes and repeats and (len(classes) <= MOST_BARS or not values)):
        parts.append(class_plot(classes) if classes else None)
        values, lengths = None, lengths if attribute.shape else None
    if values:
        subject = "pixels" if summary.sides else "magnitudes" if attribute.dtype.kind == "c" else "values"
        found = values.to_dict()
        parts += [
            _facts({name: number_text(found[name]) for name in ("min", "max", "mean", "std")}),
            histogram_plot(values, subject),
        ]
    unit = "length" if None in attribute.shape else attribute.datatype.length_unit
    ranges = {name[:-1]: one for name, one in summary.sides.items()} | {unit: lengths}
    facts = {
        name: " to ".join(dict.fromkeys(map(number_text, (one.low, one.high))))
        for name, one in ranges.items()
        if one and one.finite
    }
    if lengths and lengths.finite:
        parts.append(_facts(facts | {f"mean {unit}": number_text(lengths.mean)}))
        parts.append(None if summary.sides else histogram_plot(lengths, unit))
    elif facts:
        parts.append(_facts(facts))
    faults = {"NaN": values and values.nans, "infinite": values and values.infinities}
    for fault, count in (faults | {"unreadable": summary.unreadable}).items():
        parts.append(tag("span.warning", f"{count:,} {fault}") if count else None)
    return tag("section", *parts)


def _facts(facts: dict[str, str]) -> Element:
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", text)) for name, text in facts.items()))


def _html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
