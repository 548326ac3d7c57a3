"""objds import and objds export."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import click

from objds.amounts import counted, size_text
from objds.cli.checkpoints import export_run
from objds.cli.looking import columns_option
from objds.cli.options import Access, access_options, step_option, version_option
from objds.cli.output import json_option, print_json, print_table, say
from objds.config.location import is_bucket
from objds.errors import ObjdsWarning
from objds.format.commit import DATASET, RUN

if TYPE_CHECKING:
    from objds.importers import ImportReport

_SHOWN = 5


def _types(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if any("=" not in text for text in given):
        raise click.BadParameter("it is NAME=TYPE, such as label=int32.")
    return {name: type_name for name, _, type_name in (text.rpartition("=") for text in given)}


def _sel(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, _, labels in (text.partition("=") for text in given):
        if not labels or name in found:
            raise click.BadParameter("it is level=500,850 or time=2019-01..2019-06, once for each dimension.")
        first, is_range, last = labels.partition("..")
        listed = [one for one in labels.split(",") if one] if "," in labels else labels
        found[name] = slice(first or None, last or None) if is_range else listed
    return found


def _compressor(_context: click.Context, _option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    library, _, level = text.rpartition(":")
    return {"complib": library, "complevel": int(level)} if level.isdecimal() else {"complib": text}


class _ImportCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The seed after --shuffle is optional, so a source there must not be taken for it."""
        args = [
            "--shuffle=0" if one == "--shuffle" and not following.isdecimal() else one
            for one, following in zip(args, [*args[1:], ""], strict=False)
        ]
        return super().parse_args(ctx, args)


@click.command("import", cls=_ImportCommand)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("destination", metavar="DEST")
@click.option(
    "--from", "format", metavar="FORMAT", help="Such as hdf5, parquet, csv, jsonl, images or matorage."
)
@click.option("--select", metavar="NAME", multiple=True, help="Import only this name, group or glob.")
@click.option("--skip", metavar="NAME", multiple=True, help="Leave this name, group, glob or file out.")
@click.option("--sel", metavar="DIM=A,B|A..B", multiple=True, callback=_sel, help="Take these coordinates.")
@click.option("--type", "types", metavar="NAME=TYPE", multiple=True, callback=_types, help="Store as TYPE.")
@click.option("--vary", metavar="NAME", multiple=True, help="Its shape may differ between sources.")
@click.option("--mask", metavar="NAME", multiple=True, help="Fill nulls, and add NAME_valid.")
@click.option("--split", metavar="NAME", help="Import this split, such as train, or merge them: all.")
@click.option("--subset", metavar="NAME", help="Hugging Face: import this config of its card.")
@click.option("--classes", metavar="A,B|FILE", help="The classes, in the order of their numbers.")
@click.option("--shuffle", type=click.IntRange(0), metavar="[SEED]", help="Write the rows in random order.")
@click.option("--raw", is_flag=True, help="Take the stored values, without the format's conventions.")
@click.option("--check", is_flag=True, help="Decode all media. With --dry-run, check every value.")
@click.option(
    "--gop", type=click.IntRange(1), metavar="N", help="Video: encode anew, with a keyframe every N."
)
@click.option("--on-error", type=click.Choice(["refuse", "skip"]), default="refuse", help="For bad media.")
@click.option("--separator", metavar="CHAR", help="CSV: what stands between columns.")
@click.option("--quote", type=click.Choice(["double", "none"]), help="CSV: whether quotes enclose cells.")
@click.option("--header", type=click.IntRange(0), metavar="LINE", help="CSV: the line of names; 0 for none.")
@click.option("--decimal", type=click.Choice([".", ","]), metavar="MARK", help="CSV: '.' or ','.")
@click.option("--encoding", metavar="NAME", help="CSV and JSON Lines: such as cp1252. [default: utf-8]")
@click.option("--group", metavar="PATH", help="HDF5: import this group.")
@click.option("--logs", is_flag=True, help="HDF5: import named logs, with their anchors.")
@click.option(
    "--log-per", type=click.Choice(["file", "group", "axis"]), help="What one log is. Implies --logs."
)
@click.option("--log-by", metavar="COLUMN", help="Each run of equal values in it is one log.")
@click.option("--row-axis", type=click.Choice(["first", "last"]), help="MATLAB: the dimension of rows.")
@click.option("--join", type=click.Choice(["rows", "columns"]), help="How several .npy files combine.")
@click.option("--compress", metavar="LIB[:LEVEL]", callback=_compressor, help="Such as blosc:zstd:5.")
@click.option("--max-object-size", metavar="SIZE", help="The size of a shard, such as 16MiB.")
@click.option("--again", is_flag=True, help="Add files that the dataset has already.")
@click.option("--refresh", is_flag=True, help="Replace the dataset's contents instead of appending.")
@click.option("--write-id", metavar="ID", help="A second import with this id adds nothing.")
@click.option("--single-writer", is_flag=True, help="Write to a store that lacks create-if-absent.")
@click.option("--dry-run", is_flag=True, help="Print the attributes, rows and size, and write nothing.")
@json_option
@access_options
def import_command(access: Access, **options: Any) -> None:
    """Make a dataset from existing files, or append them to one.

    A SOURCE is a file (HDF5, netCDF-4, Zarr, AnnData, MATLAB 7.3, .npy, .npz, Parquet, Arrow, CSV, JSON Lines, a
    WebDataset tar or Megatron's .idx), a folder or glob of such files or of images, sounds or videos, or a Hugging
    Face, Delta, LeRobot or matorage dataset, on disk or in a bucket. DEST is s3://bucket/prefix/name or a folder.
    """
    from objds.importers import import_data  # h5py would slow every other command's start

    run_and_report(import_data, "import", access, **options)


def run_and_report(
    add: Callable[..., "ImportReport"],
    verb: str,
    access: Access,
    sources: tuple[str, ...],
    destination: str,
    logs: bool,
    log_per: str | None,
    compress: dict[str, Any] | None,
    max_object_size: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    size = {} if max_object_size is None else {"max_object_size": max_object_size}
    config = access.dataset(destination, compressor=compress, **size)
    places = [access.storage(one) if is_bucket(one) else one for one in sources]
    warnings.filterwarnings(
        "ignore", "Skipped .* stray|Left out .* bad", ObjdsWarning
    )  # The report lists them.
    report = add(places, config, logs=log_per or logs, timeout=access.timeout, **options)
    if as_json:
        attributes = [attribute.to_dict() for attribute in report.attributes]
        print_json({"url": config.url, **dataclasses.asdict(report), "attributes": attributes})
    else:
        _print_report(report, config.url, options["dry_run"], verb)


def _print_report(report: "ImportReport", url: str, dry_run: bool, verb: str) -> None:
    print_table(
        (one.name, f"string({one.itemsize})" if one.itemsize else one.type, one.shape)
        for one in report.attributes
    )
    for note in report.notes:
        say(f"Note: {note}")
    for label, names, noun in (("Skipped", report.skipped, "stray file"), ("With", report.files, "file")):
        if names:
            more = ", ..." if len(names) > _SHOWN else "."
            say(f"{label} {counted(len(names), noun)}: {', '.join(names[:_SHOWN])}{more}")
    for line in report.left_out:
        say(f"Left out: {line}.")
    logs = f" in {counted(report.logs, 'log')}" if report.logs else ""
    what = (
        f"{counted(report.rows, 'row')}{logs} ({'about ' * report.size_is_estimate}{size_text(report.size)})"
    )
    if dry_run:
        say(f"Would {verb} {what} to {url}.")
    elif not report.published and report.rows_before:
        say(f"Nothing was added: {url} has these sources already.")
    elif not report.published:
        say(f"Nothing was added: {url} has a write with this id already.")
    elif report.rows_before:
        say(f"Appended {what} to the {report.rows_before:,} that {url} had.")
    else:
        say(f"{verb.title()}ed {what} to {url}.")


def _ids(_context: click.Context, _option: click.Parameter, file: IO[bytes] | None) -> list[int] | None:
    try:
        return (
            None
            if file is None
            else list(map(int, file.read().decode("utf-8-sig").replace(",", " ").split()))
        )
    except ValueError as error:
        raise click.BadParameter(f"it is a file of integers, one a line ({error!s:.100}).") from None


@click.command("export")
@click.argument("location")
@click.argument("destination", metavar="FILE")
@columns_option
@click.option(
    "--ids", type=click.File("rb"), callback=_ids, help="Only the rows whose ids it lists; - is stdin."
)
@click.option("--with-ids", is_flag=True, help="Add each row's id, as row_id.")
@click.option("--binary", metavar="NAME", multiple=True, help="This string attribute holds bytes, not text.")
@version_option
@step_option
@click.option("--only", metavar="NAME", help="Of a checkpoint, only the tensors below this name.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
@json_option
@access_options
def export_command(
    location: str,
    destination: str,
    step: str | None,
    only: str | None,
    overwrite: bool,
    as_json: bool,
    access: Access,
    **options: Any,
) -> None:
    """Write a dataset, a sample log or a checkpoint to one ordinary file.

    FILE ends in .h5 or .npz, or for a dataset's rows alone in .parquet, .jsonl or .jsonl.gz. For a
    checkpoint it ends in .safetensors. A dataset's may be a URL in a bucket.
    """
    config, timeout = access.dataset(location), access.timeout
    history = config.history(timeout)
    kind, given = (
        history.kind,
        {name: value for name, value in options.items() if value not in (None, (), False)},
    )
    if kind != DATASET and given:
        raise click.UsageError("--version is for datasets, as are --column, --ids, --with-ids and --binary.")
    if kind == RUN:
        return export_run(history, destination, step, only, overwrite, as_json)
    if step is not None or only is not None:
        raise click.UsageError("--step and --only are for checkpoints.")
    if kind == DATASET:
        from objds.importers import export_data

        path = access.storage(destination) if is_bucket(destination) else destination
        rows = export_data(config, path, overwrite=overwrite, timeout=timeout, **given)
    else:
        from objds.samplelog import export_log

        rows = export_log(config, destination, overwrite=overwrite, timeout=timeout)
    if as_json:
        print_json({"url": config.url, "path": destination, "kind": kind, "rows": rows})
    else:
        say(f"Exported {counted(rows, 'row')} of {config.url} to {destination}.")
