"""The commands that only read: ls, info, log, head and verify."""

import json
import os
import sys
from itertools import islice
from typing import Any

import click

from objds.amounts import counted, size_text
from objds.cli.checkpoints import print_run
from objds.cli.failures import FAILED
from objds.cli.options import Access, access_options, step_option, version_option, workers_option
from objds.cli.output import amount_text, json_option, print_json, print_table, say
from objds.cli.values import plain_value
from objds.config import StorageConfig
from objds.errors import NotFoundError
from objds.format.commit import RUN, SAMPLE_LOG
from objds.maintain.describe import describe_dataset, list_datasets, list_versions
from objds.maintain.verify import verify_dataset
from objds.sources.reader import Reader

columns_option = click.option(
    "-c", "--column", "columns", multiple=True, metavar="NAME", help="Only this; may be repeated."
)

_FOLDERS_NAMED = 20
_LOG_SIZES = {
    "batch_size": "Batch size",
    "n_samples_per_epoch": "Samples an epoch",
    "n_batches_per_epoch": "Batches an epoch",
}
_LOG_PARTS = ("train", "eval")


@click.command("ls")
@click.argument("location", required=False)
@access_options
@json_option
def ls_command(location: str | None, access: Access, as_json: bool) -> None:
    """List the datasets in a bucket, a prefix or a folder.

    Without LOCATION: where a DataConfig with the same options and no prefix would look.
    """
    config = StorageConfig(**access.settings) if location is None else access.storage(location)
    if location is not None and config.root_store().in_place and not os.path.exists(config.endpoint):
        raise NotFoundError(f"There is no folder {config.endpoint}. A bucket is written s3://bucket/prefix.")
    found = list_datasets(config, access.timeout)
    if access.additional is not None:
        found = [one for one in found if one.get("additional") == access.additional]
    if as_json:
        print_json(found)
        return
    if rows := [_listed(one) for one in found if "problem" not in one]:
        print_table([("NAME", "ADDITIONAL", "KIND", "ROWS", "SIZE", "VERSION", "LOCATION"), *rows])
    for one in found:
        if "problem" in one:
            say(f"Warning: {one['problem']}", error=True)
    if not found:
        root = config.root_store(access.timeout)
        deeper = ", ".join(f"{name}/" for name in islice(root.folders(), _FOLDERS_NAMED))
        say(f"No datasets in {root.url()}." + (f" It has the folders {deeper}" if deeper else ""), error=True)


def _listed(one: dict[str, Any]) -> tuple[object, ...]:
    additional = _json_text(one["additional"]) if one["additional"] else "-"
    rows = counted(one["rows"], "save") if one["kind"] == SAMPLE_LOG else f"{one['rows']:,}"
    rows = counted(len(one["steps"]), "checkpoint") if one["kind"] == RUN else rows
    size = size_text(one["size"])
    return one["dataset_name"], additional, one["kind"], rows, size, one["version"], one["url"]


@click.command("info")
@click.argument("location")
@version_option
@step_option
@access_options
@json_option
def info_command(
    location: str, version: int | str | None, step: str | None, access: Access, as_json: bool
) -> None:
    """Show a dataset's size, attributes, files, logs and anchors, or a run's checkpoints."""
    config = access.dataset(location)
    info = describe_dataset(config, version, access.timeout)
    if (version if info["kind"] == RUN else step) is not None:
        raise click.UsageError("A checkpoint is chosen with --step, and anything else with --version.")
    if info["kind"] == RUN:
        return print_run(info, config.history(access.timeout), step, as_json)
    if info["kind"] == SAMPLE_LOG and info["version"] == info["latest_version"]:
        from objds.samplelog import describe_log

        log = describe_log(config, timeout=access.timeout)
        info["sample_log"] = {name: log[name] for name in (*_LOG_SIZES, *_LOG_PARTS)}
    if as_json:
        print_json(info)
        return
    compressor = info["compressor"]
    level = compressor.get("complevel")
    facts = [
        ("Name", info["dataset_name"]),
        ("Additional", _json_text(info["additional"])),
        ("Kind", info["kind"]),
        ("Location", info["url"]),
        ("Id", info["dataset_id"]),
        ("Version", f"{info['version']}, of {info['oldest_version']} to {info['latest_version']}"),
        ("Time", info["time"]),
        ("Saves" if info["kind"] == SAMPLE_LOG else "Rows", f"{info['rows']:,}"),
        ("Shards", f"{info['shards']:,}"),
        ("Size", f"{size_text(info['size'])} stored, {size_text(info['values_size'])} of values"),
        ("Compression", f"{compressor.get('complib')}, level {level}" if level else "none"),
        *_link_facts(info.get("linked")),
        *_edit_facts(info),
        *([("Logs", f"{info['logs']:,}")] if info.get("logs") else []),
    ]
    columns = []
    if log := info.get("sample_log", {}):
        facts += [(label, f"{log[name]:,}") for name, label in _LOG_SIZES.items()]
        for part in _LOG_PARTS:
            saves, first, last = (log[part][name] for name in ("saves", "first_step", "last_step"))
            steps = f", steps {first:,} to {last:,}" if saves else ""
            facts.append((part.capitalize(), counted(saves, "save") + steps))
            columns += [(one["name"], part, one["type"], tuple(one["shape"])) for one in log[part]["columns"]]
    print_table(facts)
    attributes = [
        (one["name"], one["type"] + (f"[{one['itemsize']}]" if one["itemsize"] else ""), tuple(one["shape"]))
        for one in info["attributes"]
    ]
    for heading, rows in (
        (("ATTRIBUTE", "TYPE", "SHAPE"), attributes),
        (("COLUMN", "PART", "TYPE", "SHAPE"), columns),
        (("FILE", "SIZE"), [(name, size_text(size)) for name, size in info["files"].items()]),
        (("ANCHORS", "COUNT"), [(name, f"{count:,}") for name, count in info.get("anchors", {}).items()]),
    ):
        if rows:
            say()
            print_table([heading, *rows])


def _edit_facts(info: dict[str, Any]) -> list[tuple[str, str]]:
    facts = []
    if edits := info.get("edits"):
        rows, files = (
            counted(edits["deleted_rows"], "deleted row"),
            counted(edits["column_files"], "column file"),
        )
        facts.append(("To compact", f"{rows}, {files}, {counted(edits['patches'], 'patch file')}"))
    if tags := info.get("tags"):
        facts.append(
            ("Tags", ", ".join(f"{name} (version {version})" for name, version in sorted(tags.items())))
        )
    return facts


def _link_facts(linked: dict[str, Any] | None) -> list[tuple[str, str]]:
    if linked is None:
        return []
    quick = counted(linked["unchecked_shards"], "shard")
    unchecked = f"unchecked in {quick}: --quick pinned only each file's size and ETag or time"
    return [
        ("Linked", f"{counted(linked['shards'], 'shard')}, to {size_text(linked['size'])} of chunks"),
        ("Sources", ", ".join(linked["sources"])),
        ("Chunks", unchecked if linked["unchecked_shards"] else "checked"),
    ]


@click.command("log")
@click.argument("location")
@click.option("-n", "--last", type=click.IntRange(1), metavar="N", help="Only the newest N versions.")
@access_options
@json_option
def log_command(location: str, last: int | None, access: Access, as_json: bool) -> None:
    """List a dataset's versions, oldest first."""
    versions = list_versions(access.dataset(location), access.timeout)[-(last or 0) :]
    if as_json:
        print_json(versions)
        return
    rows = [
        (
            f"{one['version']}{' (retired)' * one['retired']}",
            one["time"],
            one["op"],
            f"{one['rows_added']:,}",
            f"{one['rows']:,}",
            one["write_id"] or "-",
            _changes_text(one),
        )
        for one in versions
    ]
    table = [("VERSION", "TIME", "OP", "ADDED", "ROWS", "WRITE ID", "CHANGES"), *rows]
    print_table(table if any(row[-1] for row in rows) else [row[:-1] for row in table])


def _changes_text(entry: dict[str, Any]) -> str:
    changes = entry.get("changes", {})
    parts = [f"[{name}]" for name in entry.get("tags", ())]
    parts += [f"{verb} {', '.join(changes[verb])}" for verb in ("added", "dropped") if verb in changes]
    parts += [f"renamed {old} to {new}" for old, new in changes.get("renamed", {}).items()]
    parts += [
        f"updated {name} in {counted(rows, 'row')}" for name, rows in changes.get("updated", {}).items()
    ]
    if "deleted" in changes:
        parts.append(f"deleted {counted(changes['deleted'], 'row')}")
    if "shards_replaced" in changes:
        verb = "shuffled" if changes["shuffled"] else "rewrote"
        parts.append(
            f"{verb} {counted(changes['shards_replaced'], 'shard')} into {changes['shards_written']:,}"
        )
    for name, version in changes.get("tagged", {}).items():
        parts.append(f"deleted the tag {name}" if version is None else f"tagged version {version} as {name}")
    if isinstance(source := changes.get("source"), dict):
        parts.append(f"mapped from version {source.get('version')} of {source.get('url')}")
    return "; ".join(parts)


def open_reader(location: str, columns: tuple[str, ...], version: int | str | None, access: Access) -> Reader:
    config = access.dataset(location)
    return Reader(config, index=True, columns=columns or None, version=version, timeout=access.timeout)


@click.command("head")
@click.argument("location")
@click.option("-n", "--rows", type=click.IntRange(0), default=5, metavar="N", help="How many. [default: 5]")
@columns_option
@version_option
@access_options
@json_option
def head_command(
    location: str,
    rows: int,
    columns: tuple[str, ...],
    version: int | str | None,
    access: Access,
    as_json: bool,
) -> None:
    """Show the first rows. Long values are cut short, but whole with --json."""
    with open_reader(location, columns, version, access) as data:
        count, attributes = min(rows, len(data)), data.attributes
        batch = data.take(slice(count), decode=False)
    if as_json:
        print_json([{a.name: plain_value(batch[a.name][row], a) for a in attributes} for row in range(count)])
    else:
        lines = [(row, *(a.datatype.brief(batch[a.name][row]) for a in attributes)) for row in range(count)]
        print_table([("ROW", *(a.name for a in attributes)), *lines])


@click.command("verify")
@click.argument("location")
@workers_option
@access_options
@json_option
def verify_command(location: str, workers: int | None, access: Access, as_json: bool) -> None:
    """Read every commit, shard, file and linked chunk, and report all faults."""
    config = access.dataset(location)
    store = config.store(access.timeout)
    commits, checked, faults = verify_dataset(store, workers, config.sources(access.timeout))
    if as_json:
        counts = {"commits": commits, **checked._asdict()}
        print_json({"url": store.url(), "ok": not faults, **counts, "faults": [f._asdict() for f in faults]})
    else:
        for fault in faults:
            say(fault.message.replace("; `objds verify` checks the rest", ""))
        verdict = f"has {counted(len(faults), 'fault')}" if faults else "is intact"
        say(f"{store.url()} {verdict}. Checked {counted(commits, 'commit')} and {amount_text(checked)}.")
    if faults:
        sys.exit(FAILED)


def _json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
