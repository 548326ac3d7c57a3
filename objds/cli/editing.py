"""The commands that name and reorganize versions: tag and compact."""

import click

from objds.amounts import counted
from objds.cli.changing import single_writer_option
from objds.cli.options import Access, access_options, version_option
from objds.cli.output import json_option, print_json, print_table, say
from objds.format.snapshot import snapshot_of


@click.command("tag")
@click.argument("location")
@click.argument("name", required=False)
@version_option
@click.option("--move", is_flag=True, help="Let a tag that names another version be moved.")
@click.option("--delete", is_flag=True, help="Remove the tag.")
@single_writer_option
@access_options
@json_option
def tag_command(
    location: str,
    name: str | None,
    version: int | str | None,
    move: bool,
    delete: bool,
    single_writer: bool,
    access: Access,
    as_json: bool,
) -> None:
    """Name a version, so that it opens by that name and gc keeps it. Without NAME, list the tags."""
    from objds.editing import tag

    config = access.dataset(location)
    if name is None:
        if version or move or delete:
            raise click.UsageError("--version, --move and --delete need the NAME of a tag.")
        tags = config.history(access.timeout).tags
        if as_json:
            print_json(tags)
        elif tags:
            print_table([("TAG", "VERSION"), *sorted(tags.items())])
        else:
            say(f"{config.url} has no tags.", error=True)
        return
    named = tag(
        config, name, version, move=move, delete=delete, single_writer=single_writer, timeout=access.timeout
    )
    if as_json:
        print_json({"url": config.url, "tag": name, "version": named, "deleted": delete})
    else:
        say(f"{name} {'no longer names' if delete else 'names'} version {named} of {config.url}.")


@click.command("compact")
@click.argument("location")
@click.option("--shuffle", is_flag=True, help="Store all rows, or whole logs, in random order.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="Chooses that order. [default: 0]"
)
@click.option(
    "--max-object-size", default="16MiB", show_default=True, metavar="SIZE", help="Of the new shards."
)
@single_writer_option
@access_options
@json_option
def compact_command(
    location: str,
    shuffle: bool,
    seed: int,
    max_object_size: str,
    single_writer: bool,
    access: Access,
    as_json: bool,
) -> None:
    """Join small shards, and fold in added columns, updates and deletions. Old versions stay until gc."""
    from objds.editing import compact

    config = access.dataset(location, max_object_size=max_object_size)
    before = config.history(access.timeout).version
    version = compact(config, shuffle, seed=seed, single_writer=single_writer, timeout=access.timeout)
    entry = snapshot_of(config.history(access.timeout), version).log[-1]
    changes = entry["changes"] if version > before and entry["op"] == "compact" else {}
    replaced, written = (changes.get(name, 0) for name in ("shards_replaced", "shards_written"))
    if as_json:
        print_json(
            {"url": config.url, "version": version, "shards_replaced": replaced, "shards_written": written}
        )
    elif replaced:
        say(f"Rewrote {counted(replaced, 'shard')} as {written:,}. {config.url} is at version {version}.")
    else:
        say(f"Nothing to compact in {config.url}.")
