"""The command that finds out why a store or the cache doesn't work, or is slow."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import click

from objds.cache.folder import CacheFolder
from objds.cli.caching import cache_option
from objds.cli.failures import FAILED as FAILURE_STATUS
from objds.cli.options import Access, access_options
from objds.cli.output import json_option, print_json, say
from objds.config import StorageConfig
from objds.errors import ConfigError, ObjdsError
from objds.maintain.doctor import FAILED, OK, SKIPPED, Finding, examine_cache, examine_dataset, examine_store
from objds.store import DEFAULT_TIMEOUT

_IMPATIENT_SECONDS = 20.0


@click.command("doctor")
@click.argument("location", required=False)
@click.option("--read-only", is_flag=True, help="Store no test objects.")
@cache_option
@access_options
@json_option
def doctor_command(
    location: str | None, read_only: bool, cache_folder: str | None, access: Access, as_json: bool
) -> None:
    """Try a bucket, prefix, dataset or folder, and this machine's cache. Says what to do about each fault.

    A dataset in a bucket is also read for a few seconds, to tell the rate that one node can expect.
    Without LOCATION: the bucket `objds` of --endpoint, or else only the cache.
    """
    timeout = _IMPATIENT_SECONDS if access.timeout == DEFAULT_TIMEOUT else access.timeout
    findings, cache = [], CacheFolder(cache_folder, timeout)
    for found in chain(
        _store_findings(location, access, timeout, read_only, cache),
        examine_cache(cache),
    ):
        findings.append(found)
        if not as_json:
            say(f"{found.status:<8} {found.check:<14} {found.detail}")
    if as_json:
        print_json([found._asdict() for found in findings])
    if any(found.status == FAILED for found in findings):
        click.get_current_context().exit(FAILURE_STATUS)


def _store_findings(
    location: str | None, access: Access, timeout: float, read_only: bool, cache: CacheFolder
) -> Iterator[Finding]:
    if location is None and not any(access.settings.values()):
        yield Finding("store", SKIPPED, "Give a location to try one.")
        return
    try:
        if location is None:
            store = StorageConfig(**access.settings).root_store(timeout)
        elif access.additional:
            store = access.dataset(location).store(timeout)
        else:
            store = access.storage(location).root_store(timeout)
    except ObjdsError as error:
        yield Finding("settings", FAILED, str(error))
        return
    is_readable = False
    for found in examine_store(store, write=not read_only):
        is_readable |= found.check == "read" and found.status == OK
        yield found
    if location is not None and is_readable:
        with suppress(ConfigError):  # The location can't name a dataset.
            yield from examine_dataset(access.dataset(location), cache, timeout)
