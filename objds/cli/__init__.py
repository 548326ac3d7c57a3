"""The objds command: parsing and printing, nothing else."""

import click

from objds import __version__
from objds.cli.failures import PlainErrors


@click.group(cls=PlainErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="objds")
def main() -> None:
    """Look at, check, copy and clean up datasets.

    A LOCATION is s3://bucket/prefix/name or a dataset's folder. Keys come from the standard AWS_* variables
    and profiles.
    """
