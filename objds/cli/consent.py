"""Commands that delete do so only with --yes."""

import sys

import click

from objds.cli.failures import FAILED
from objds.cli.options import Command
from objds.cli.output import say


def consent_options(command: Command) -> Command:
    yes = click.option("-y", "--yes", is_flag=True, help="Really remove it.")
    dry_run = click.option("--dry-run", is_flag=True, help="Only show it, and exit with 0.")
    return yes(dry_run(command))


def require_consent(yes: bool, dry_run: bool) -> None:
    """Called after showing what would go. A script that forgot --yes must not seem to have worked."""
    if not (yes or dry_run):
        say("Nothing was changed. Add --yes to go ahead.", error=True)
        sys.exit(FAILED)
