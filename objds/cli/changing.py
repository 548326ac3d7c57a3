"""The commands that change a store: cp, rm and gc."""

import os
import re
from dataclasses import replace
from functools import partial

import click

from objds.amounts import counted
from objds.cli.consent import consent_options, require_consent
from objds.cli.options import Access, access_options, require_bucket, workers_option
from objds.cli.output import amount_text, json_option, print_json, say
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import Garbage, collect_garbage, find_garbage
from objds.maintain.holders import Holders
from objds.maintain.inventory import PATTERNS, Amount
from objds.maintain.materialize import materialize_dataset
from objds.maintain.remove import find_contents, remove_dataset

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

single_writer_option = click.option(
    "--single-writer", is_flag=True, help="Accept a store that ignores create-if-absent; nobody else writes."
)


@click.command("cp")
@click.argument("source")
@click.argument("destination")
@click.option("--to-endpoint", metavar="URL", help="The destination's server, if it is another.")
@click.option("--to-profile", metavar="NAME", help="The destination's AWS profile, if it is another.")
@click.option("--to-iam", is_flag=True, help="Use this machine's role for the destination only.")
@click.option("--repair", is_flag=True, help="Hash what the destination holds, and replace what is damaged.")
@click.option("--materialize", is_flag=True, help="Copy the latest version, with the rows that it links to.")
@single_writer_option
@workers_option
@access_options
@json_option
def cp_command(
    source: str,
    destination: str,
    to_endpoint: str | None,
    to_profile: str | None,
    to_iam: bool,
    repair: bool,
    materialize: bool,
    single_writer: bool,
    workers: int | None,
    access: Access,
    as_json: bool,
) -> None:
    """Copy a dataset with its versions. Run it again to resume, or to update the copy.

    DESTINATION is the copy's own location. If it ends with '/', the copy goes into it under the same name.
    """
    if to_endpoint:
        require_bucket("--to-endpoint", destination)
    original = access.dataset(source)
    if destination.endswith(("/", os.sep)) or re.fullmatch(r"\w+://[^/]+|\.\.?", destination):
        destination = f"{destination.rstrip('/')}/{os.path.basename(original.url)}"
    settings: dict[str, str | None] = {"endpoint": to_endpoint} if to_endpoint else {}
    if to_profile or to_iam:
        settings.update(profile=to_profile, credentials="iam" if to_iam else None)
    copy = replace(access, additional=None).dataset(destination, **settings)
    if repair and materialize:
        raise click.UsageError("--materialize makes a new dataset, so there is nothing to --repair.")
    run = materialize_dataset if materialize else partial(copy_dataset, repair=repair)
    version, commits, copied, present = run(
        original, copy, workers=workers, single_writer=single_writer, timeout=access.timeout
    )
    if as_json:
        amounts = {"copied": copied._asdict(), "present": present._asdict()}
        print_json({"url": copy.url, "version": version, "commits": commits, **amounts})
    else:
        there = f"; {present.objects:,} more were there" if present.objects else ""
        say(f"Copied {counted(commits, 'commit')} and {amount_text(copied)}{there}.")
        say(f"{copy.url} is at version {version}.")


@click.command("rm")
@click.argument("location")
@consent_options
@access_options
@json_option
def rm_command(location: str, yes: bool, dry_run: bool, access: Access, as_json: bool) -> None:
    """Remove a dataset with all its versions, even a damaged one."""
    store = access.dataset(location).store(access.timeout)
    done = yes and not dry_run
    contents = remove_dataset(store) if done else find_contents(store)
    parts = {name: Amount.of([one for one in contents if one.key.startswith(name)]) for name in PATTERNS}
    if as_json:
        print_json({"url": store.url(), "done": done, **{name: one._asdict() for name, one in parts.items()}})
    else:
        say(f"{'Removed' if done else 'Would remove'} {store.url()}:")
        for name, amount in parts.items():
            if amount.objects:
                say(f"  {amount_text(amount, name.removesuffix('s'))}")
    require_consent(yes, dry_run)


def _age(_context: click.Context, _option: click.Parameter, text: str) -> float:
    # A bare number could be seconds or days.
    match = re.fullmatch(
        r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhd])", "0s" if text == "0" else text.strip().lower()
    )
    if not match:
        raise click.BadParameter("it is a number with a unit, such as 90s, 30m, 12h or 7d, or 0.")
    return float(match[1]) * _SECONDS[match[2]]


@click.command("gc")
@click.argument("location")
@click.option(
    "--older-than",
    default="24h",
    show_default=True,
    metavar="AGE",
    callback=_age,
    help="Spare the orphans of a write that has uploaded anything since.",
)
@click.option(
    "--keep-versions",
    type=click.IntRange(1),
    metavar="N",
    help="Retire the versions before the last N writes, unless tagged. [default: keep all]",
)
@single_writer_option
@consent_options
@access_options
@json_option
def gc_command(
    location: str,
    older_than: float,
    keep_versions: int | None,
    single_writer: bool,
    yes: bool,
    dry_run: bool,
    access: Access,
    as_json: bool,
) -> None:
    """Remove what unfinished writes left, and old versions if told to."""
    store = access.dataset(location).store(access.timeout)
    done = yes and not dry_run
    if done:
        garbage = collect_garbage(store, older_than, keep_versions, single_writer)
    else:
        garbage = find_garbage(store, older_than, keep_versions)
    if as_json:
        parts = {"orphans": garbage.orphans, "outdated": garbage.outdated, "spared": garbage.spared}
        print_json(
            {
                "url": store.url(),
                "done": done,
                **{
                    name: {**Amount.of(part)._asdict(), "keys": [one.key for one in part]}
                    for name, part in parts.items()
                },
                "retired_versions": list(garbage.versions),
                "rebuilt_checkpoints": garbage.checkpoints,
                "kept_tags": garbage.kept_tags,
                "deleted_rows_held_by": garbage.holders._asdict(),
            }
        )
    else:
        _print_garbage(garbage, store.url(), done)
    if garbage:
        require_consent(yes, dry_run)


def _print_garbage(garbage: Garbage, url: str, done: bool) -> None:
    removed, retired, rebuilt = (
        ("Removed", "Retired", "Rebuilt") if done else ("Would remove", "Would retire", "Would rebuild")
    )
    if versions := garbage.versions:
        which = f"versions {versions[0]} to {versions[-1]}" if len(versions) > 1 else f"version {versions[0]}"
        say(f"{retired} {which}.")
    if garbage.outdated:
        say(f"{removed} {amount_text(Amount.of(garbage.outdated))} that only retired versions need.")
    if garbage.orphans:
        say(f"{removed} {amount_text(Amount.of(garbage.orphans), 'orphan')} of unfinished writes.")
    if garbage.checkpoints:
        say(f"{rebuilt} {counted(len(garbage.checkpoints), 'checkpoint')}.")
    if not garbage:
        say(f"Nothing to remove in {url}.")
    if garbage.spared:
        say(f"Sparing {amount_text(Amount.of(garbage.spared), 'orphan')}, younger than --older-than.")
    if garbage.kept_tags:
        say(f"Keeping the older versions that these tags name: {', '.join(garbage.kept_tags)}.")
    _print_holders(garbage.holders)


def _print_holders(holders: Holders) -> None:
    if holders.needs_compaction:
        say("Deleted rows are still stored in the latest version. Run `objds compact`, then gc again.")
    elif holders.versions:
        say(
            f"Deleted rows may still be stored in versions up to {holders.versions[-1]}. Pass --keep-versions 1."
        )
    if holders.orphans:
        say("Deleted rows may still be stored in the spared orphans. Pass --older-than 0 once nobody writes.")
    for name in holders.tags:
        say(
            f"Deleted rows may still be stored in the version tagged {name}. `objds tag --delete` lets it go."
        )
    for source in holders.sources:
        say(f"Deleted rows may still be stored in the linked source {source}, which objds never changes.")
