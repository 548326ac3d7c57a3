"""The options that say where a dataset is and how to reach it."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import click

from objds.config import DataConfig, StorageConfig
from objds.config.location import is_bucket
from objds.config.options import seconds
from objds.format.edits import TAG_NAME
from objds.store import DEFAULT_TIMEOUT
from objds.store.registry import kind_of
from objds.store.settings import ANONYMOUS, IAM

_SETTINGS = ("endpoint", "profile", "addressing", "requester_pays", "kms_key")

Command = Callable[..., None]


def _version(_context: click.Context, _option: click.Parameter, text: str | None) -> int | str | None:
    if text is None or (TAG_NAME.fullmatch(text) and not text.isdigit()):
        return text
    number: int = click.IntRange(1)(click.INT(text, _option, _context), _option, _context)
    return number


version_option = click.option(
    "--version", callback=_version, metavar="N|TAG", help="An earlier version. [default: the latest]"
)
step_option = click.option("--step", metavar="STEP", help="Which of a run's checkpoints. [default: the last]")
workers_option = click.option(
    "--workers",
    type=click.IntRange(1, 256),
    metavar="N",
    help="Objects at a time. [default: as many as help]",
)


@dataclass(frozen=True)
class Access:
    """Turns the locations that the user typed into configs."""

    timeout: float = DEFAULT_TIMEOUT
    additional: dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    allow_sources: tuple[str, ...] = ()

    def dataset(self, location: str, **options: Any) -> DataConfig:
        """`options` are further keywords of `DataConfig`."""
        settings = self._settings_for(location) | options
        settings["allow_sources"] = [
            self.storage(one) if is_bucket(one) else one for one in self.allow_sources
        ]
        return DataConfig.from_url(_given(location), additional=self.additional, **settings)

    def storage(self, location: str) -> StorageConfig:
        return StorageConfig.from_url(_given(location), **self._settings_for(location))

    def _settings_for(self, location: str) -> dict[str, Any]:
        """Where a command names several kinds of store, the options are for the first bucket's kind."""
        kind, locations = kind_of(location), _locations()
        first = next(filter(None, map(kind_of, locations)), kind)
        settings = dict(self.settings) if kind is first else {}
        if "destination" in click.get_current_context().params:
            # A key to encrypt with is for what is written, and going without keys for what is read.
            is_written = location not in locations[:-1]
            settings["kms_key"] = self.settings["kms_key"] if is_written and kind else None
            if is_written and settings.get("credentials") == ANONYMOUS:
                settings["credentials"] = None
        return settings


def access_options(command: Command) -> Command:
    """Adds the shared options to a command, which receives them as `access: Access`."""

    @click.option(
        "--endpoint", metavar="URL", help="The server. [default: $AWS_ENDPOINT_URL, or the cloud's]"
    )
    @click.option("--profile", metavar="NAME", help="An AWS profile. [default: $AWS_PROFILE]")
    @click.option("--iam", is_flag=True, help="Use the role of this cloud machine or container.")
    @click.option("--anonymous", is_flag=True, help="Read a public bucket without keys.")
    @click.option(
        "--addressing", type=click.Choice(["path", "virtual"]), help="Where an S3 bucket's name goes."
    )
    @click.option(
        "--requester-pays", is_flag=True, help="Accept the charges of a bucket that bills its readers."
    )
    @click.option("--kms-key", metavar="KEY", help="Have the server encrypt what is written with this key.")
    @click.option(
        "--allow-source", metavar="PREFIX", multiple=True, help="Let a linked dataset read files below this."
    )
    @click.option("--additional", metavar="JSON", callback=_json_object, help="The dataset's `additional`.")
    @click.option(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        show_default=True,
        help="Give up on a store that is silent for this long.",
    )
    @functools.wraps(command)
    def with_access(
        iam: bool, anonymous: bool, additional: dict[str, Any] | None, timeout: float, **others: Any
    ) -> None:
        settings = {name: others.pop(name) for name in _SETTINGS}
        if settings["endpoint"]:
            require_bucket("--endpoint", *_locations())
        if iam and anonymous:
            raise click.UsageError("Give --iam or --anonymous, not both.")
        settings["credentials"] = IAM if iam else ANONYMOUS if anonymous else None
        access = Access(seconds("--timeout", timeout), additional, settings, others.pop("allow_source"))
        command(access=access, **others)

    return with_access


def require_bucket(option: str, *locations: str) -> None:
    """Beside a server, `bucket/name` is a slip, and would write or remove a local folder."""
    if locations and not any(map(is_bucket, locations)):
        raise click.UsageError(
            f"{option} names a server, but {locations[-1]!r} is a local path. A bucket is written "
            "s3://bucket/prefix/name."
        )


def _locations() -> list[str]:
    context, found = click.get_current_context(), []
    for name in ("sources", "source", "location", "allow_source", "destination"):
        given = context.params.get(name) or ()
        found += [given] if isinstance(given, str) else list(given)
    return found


def _given(location: str) -> str:
    # An unset shell variable must not mean the current folder.
    if not location.strip():
        raise click.UsageError("The location is empty. Give s3://bucket/prefix/name or a folder.")
    return location


def _json_object(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except (ValueError, RecursionError):
        pass
    raise click.BadParameter("""it is a JSON object, such as '{"mode": "train"}'.""")
