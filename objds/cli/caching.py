"""The commands for this machine's cache: pull, cache ls and cache clear."""

from typing import Any

import click

from objds.amounts import counted, size_text
from objds.cache.folder import CacheFolder
from objds.cli.consent import consent_options, require_consent
from objds.cli.options import Access, access_options, version_option, workers_option
from objds.cli.output import json_option, print_json, print_table, say
from objds.maintain.cache import Cached, clear_cache, list_cache
from objds.sources.reader import Reader
from objds.store import DEFAULT_TIMEOUT

_SHOWN_ID = 12

cache_option = click.option(
    "--cache-folder", metavar="PATH", help="[default: $OBJDS_CACHE, or the user's cache folder]"
)


@click.command("pull")
@click.argument("location")
@version_option
@cache_option
@workers_option
@access_options
@json_option
def pull_command(
    location: str,
    version: int | str | None,
    cache_folder: str | None,
    workers: int | None,
    access: Access,
    as_json: bool,
) -> None:
    """Download a dataset into the cache and keep it there, so that offline=True works."""
    config, root = access.dataset(location), CacheFolder(cache_folder, access.timeout).root
    with Reader(config, workers, False, root, version=version, timeout=access.timeout) as reader:
        reader.prefetch()
        rows, version, downloaded = len(reader), reader.version, int(reader.stats["bytes_downloaded"])
    if as_json:
        print_json(
            {"url": config.url, "version": version, "rows": rows, "downloaded": downloaded, "cache": root}
        )
    elif config.store().in_place:
        say(f"Checked version {version} of {config.url}. Uncompressed shards in a folder are read in place.")
    else:
        say(f"Version {version} of {config.url} ({counted(rows, 'row')}) is in {root}.")
        say(f"Downloaded {size_text(downloaded)}.")


@click.group("cache")
def cache_command() -> None:
    """List or clear this user's cache."""


@cache_command.command("ls")
@cache_option
@json_option
def cache_ls_command(cache_folder: str | None, as_json: bool) -> None:
    """List the cached datasets."""
    folder = CacheFolder(cache_folder, DEFAULT_TIMEOUT)
    found = list_cache(folder)
    if as_json:
        print_json(list(map(_described, found)))
        return
    if found:
        rows = [
            (*_identity(one), f"{one.files:,}", size_text(one.size), _yes(one.records), _yes(one.in_use))
            for one in found
        ]
        print_table([("NAME", "ID", "FILES", "SIZE", "OFFLINE", "IN USE"), *rows])
    say(f"{size_text(sum(one.size for one in found))} in {folder.root}")


@cache_command.command("clear")
@click.argument("names", nargs=-1)
@cache_option
@consent_options
@json_option
def cache_clear_command(
    names: tuple[str, ...], cache_folder: str | None, yes: bool, dry_run: bool, as_json: bool
) -> None:
    """Remove cached datasets, except those in use. NAMES are names or ids; without any, all."""
    folder, done = CacheFolder(cache_folder, DEFAULT_TIMEOUT), yes and not dry_run
    found = (clear_cache if done else list_cache)(folder, names)
    idle, busy = [one for one in found if not one.in_use], [one for one in found if one.in_use]
    if as_json:
        print_json(
            {"done": done, "removed": list(map(_described, idle)), "kept": list(map(_described, busy))}
        )
    else:
        for verb, some in (("Removed" if done else "Would remove", idle), ("In use, and so kept:", busy)):
            for one in some:
                say(f"{verb} {' '.join(_identity(one))} ({size_text(one.size)})")
        if not idle:
            say(f"Nothing to remove in {folder.root}.")
    if idle:
        require_consent(yes, dry_run)


def _described(one: Cached) -> dict[str, Any]:
    return {
        "dataset_id": one.dataset_id,
        "dataset_name": one.name,
        "files": one.files,
        "size": one.size,
        "offline": bool(one.records),
        "in_use": one.in_use,
    }


def _identity(one: Cached) -> tuple[str, str]:
    return one.name or "-", (one.dataset_id or "-")[:_SHOWN_ID]


def _yes(value: object) -> str:
    return "yes" if value else "no"
