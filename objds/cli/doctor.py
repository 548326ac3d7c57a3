"""The command that finds out why a store or the cache doesn't work, or is slow."""

from collections.abc import Iterator
from itertools import chain

import click

from objds.cache.folder import CacheFolder
from objds.cli.caching import cache_option
from objds.cli.failures import FAILED as FAILURE_STATUS
from objds.cli.options import Access, access_options
from objds.cli.output import json_option, print_json, say
from objds.config import StorageConfig
from objds.errors import ObjdsError
from objds.maintain.doctor import FAILED, SKIPPED, Finding, examine_cache, examine_store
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

    Without LOCATION: the bucket `objds` of --endpoint, or else only the cache.
    """
    timeout = _IMPATIENT_SECONDS if access.timeout == DEFAULT_TIMEOUT else access.timeout
    findings = []
    for found in chain(
        _store_findings(location, access, timeout, read_only),
        examine_cache(CacheFolder(cache_folder, timeout)),
    ):
        findings.append(found)
        if not as_json:
            say(f"{found.status:<8} {found.check:<14} {found.detail}")
    if as_json:
        print_json([found._asdict() for found in findings])
    if any(found.status == FAILED for found in findings):
        click.get_current_context().exit(FAILURE_STATUS)


def _store_findings(
    location: str | None, access: Access, timeout: float, read_only: bool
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
    yield from examine_store(store, write=not read_only)
