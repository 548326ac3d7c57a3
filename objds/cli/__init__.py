"""The objds command: parsing and printing, nothing else."""

import click

from objds import __version__
from objds.cli.caching import cache_command, pull_command
from objds.cli.changing import cp_command, gc_command, rm_command
from objds.cli.describing import describe_command, show_command
from objds.cli.doctor import doctor_command
from objds.cli.editing import compact_command, tag_command
from objds.cli.failures import PlainErrors
from objds.cli.importing import export_command, import_command
from objds.cli.linking import link_command
from objds.cli.looking import head_command, info_command, log_command, ls_command, verify_command


@click.group(cls=PlainErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="objds")
def main() -> None:
    """Look at, check, copy and clean up datasets.

    A LOCATION is s3://bucket/prefix/name, the same with az:// or gs://, or a dataset's folder. Keys come from
    where the cloud's own command finds them.
    """


for _command in (
    *(ls_command, info_command, log_command, head_command, verify_command),
    *(describe_command, show_command),
    *(cp_command, rm_command, gc_command),
    *(tag_command, compact_command),
    *(pull_command, cache_command, doctor_command),
    *(import_command, link_command, export_command),
):
    main.add_command(_command)
