"""objds link."""

from typing import Any

import click

from objds.cli.importing import import_command, run_and_report
from objds.cli.options import Access, access_options
from objds.cli.output import json_option

_AS_FOR_IMPORT = {
    *(
        "sources",
        "destination",
        "format",
        "select",
        "skip",
        "types",
        "vary",
        "split",
        "classes",
        "raw",
        "group",
    ),
    *("logs", "log_per", "row_axis", "compress", "max_object_size", "refresh", "write_id", "single_writer"),
    *("sel", "log_by", "mask", "join", "subset", "again", "dry_run"),
}


@click.command("link", params=[one for one in import_command.params if one.name in _AS_FOR_IMPORT])
@click.option("--quick", is_flag=True, help="Read only metadata: pin each file, and check no chunk.")
@click.option("--workers", type=click.IntRange(1, 256), metavar="N", help="Processes. [default: two a core]")
@json_option
@access_options
def link_command(access: Access, **options: Any) -> None:
    """Make a dataset of files where they lie, or append them to one.

    A SOURCE is a file (HDF5, netCDF-4, AnnData, MATLAB 7.3, .npy, a video, an uncompressed WebDataset tar or
    Megatron's .idx), a Zarr store, a LeRobot dataset, or a folder or glob of them, on disk or in a bucket, or such
    a file on a web server. DEST gets only an index. If it is interrupted, run it again.
    """
    from objds.importers import link  # h5py would slow every other command's start

    run_and_report(link, "link", access, **options)
