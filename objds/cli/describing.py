"""objds describe and objds show."""

from collections.abc import Iterator
from typing import Any

import click

from objds.amounts import counted, number_text, share_text
from objds.cli.looking import columns_option, open_reader
from objds.cli.options import Access, access_options, version_option
from objds.cli.output import json_option, print_json, print_table, say
from objds.datatypes.registry import kind_of

_SPREAD = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
_FIGURES = ("count", *_SPREAD, "nans", "infinities")
_LISTED_CLASSES = 20

_seed_option = click.option("--seed", type=click.IntRange(0), default=0, help="Chooses the random rows.")


@click.command("describe")
@click.argument("location")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Read only N random rows.")
@_seed_option
@click.option("--channel-axis", type=int, metavar="AXIS", help="Also by channel, along this axis of a row.")
@columns_option
@version_option
@access_options
@json_option
def describe_command(
    location: str,
    columns: tuple[str, ...],
    version: int | str | None,
    access: Access,
    as_json: bool,
    **options: Any,
) -> None:
    """Show each attribute's range, mean, deviation, quantiles, NaNs, lengths and classes."""
    with open_reader(location, columns, version, access) as reader:
        found = reader.describe(**options)
    if as_json:
        print_json(found)
        return
    rows, read, attributes = found["rows"], found["rows_read"], found["attributes"]
    say(f"All {counted(rows, 'row')}:" if read == rows else f"{counted(read, 'random row')} of {rows:,}:")
    lines = [
        (label, kind, *(number_text(figures.get(name)) for name in _FIGURES))
        for attribute in attributes.items()
        for label, kind, figures in _lines(*attribute)
    ]
    print_table([("ATTRIBUTE", "TYPE", *map(str.upper, _FIGURES)), *lines])
    for name, figures in attributes.items():
        _print_classes(name, figures.get("classes", []))
        if count := figures.get("unreadable"):
            rows = ", ".join(map(str, figures["unreadable_rows"][:10])) + ", ..." * (count > 10)
            say(f"Warning: {name!r} has {counted(count, 'unreadable image')}, in rows {rows}", error=True)


def _lines(name: str, figures: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield name, f"{figures['type']} {tuple(figures['shape']) or ''}", figures
    for place, channel in enumerate(figures.get("channels", ())):
        yield f"  channel {place}", "", channel
    for key in ("heights", "widths", "lengths"):
        if key in figures:
            label = _unit(figures) if key == "lengths" else key[:-1]
            yield f"  {label}", "", {name: figures[key][name] for name in _SPREAD}


def _unit(figures: dict[str, Any]) -> str:
    return kind_of(figures["type"]).length_unit if None not in figures["shape"] else "length"


def _print_classes(name: str, classes: list[dict[str, Any]]) -> None:
    total = sum(one["count"] for one in classes)
    named = any(one["name"] for one in classes)
    if not named and (not classes or total < 2 * len(classes)):  # Values that hardly repeat are no classes.
        return
    if len(classes) > _LISTED_CLASSES:
        classes = sorted(classes, key=lambda one: -one["count"])
    lines = [
        (one["value"], *[one["name"] or "-"] * named, f"{one['count']:,}", share_text(one["count"], total))
        for one in classes[:_LISTED_CLASSES]
    ]
    say()
    print_table([(name, *["NAME"] * named, "COUNT", "SHARE"), *lines])
    if len(classes) > _LISTED_CLASSES:
        say(f"and {len(classes) - _LISTED_CLASSES:,} more, which --json lists")


@click.command("show")
@click.argument("location")
@click.option("-o", "--output", required=True, metavar="FILE", help="The page to write, such as page.html.")
@click.option("-n", "--rows", type=click.IntRange(0), metavar="N", help="Rows to show. [default: up to 48]")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Make the plots from N random rows.")
@_seed_option
@columns_option
@version_option
@access_options
@json_option
def show_command(
    location: str,
    output: str,
    columns: tuple[str, ...],
    version: int | str | None,
    access: Access,
    as_json: bool,
    **options: Any,
) -> None:
    """Write one HTML page with the attributes, plots of their values, and random rows."""
    with open_reader(location, columns, version, access) as reader:
        reader.show(**options).save(output)
    if as_json:
        print_json({"url": reader.config.url, "path": output})
    else:
        say(f"Wrote {output}. Open it in a browser.")
