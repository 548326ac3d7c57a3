"""What info and export print for a run's checkpoints."""

from typing import Any

from objds.amounts import counted, size_text
from objds.cli.output import print_json, print_table, say
from objds.format.commit import RUN
from objds.format.history import History
from objds.maintain.checkpoints import describe_run, export_checkpoint


def print_run(info: dict[str, Any], history: History, step: str | None, as_json: bool) -> None:
    info = {**info, **describe_run(history, step)}
    del info["files"]  # The manifests, of dropped checkpoints too.
    if as_json:
        print_json(info)
        return
    facts = [("Name", info["dataset_name"]), ("Kind", info["kind"]), ("Location", info["url"])]
    print_table([*facts, ("Checkpoints", len(info["checkpoints"])), ("Size", size_text(info["size"]))])
    if not (shown := info["checkpoint"]):
        return
    say()
    rows = [(one["name"], one["step"], one["time"]) for one in info["checkpoints"]]
    print_table([("CHECKPOINT", "STEP", "TIME"), *rows])
    say()
    ranks, uploaded = counted(shown["world_size"], "rank"), size_text(shown["uploaded"])
    say(f"Checkpoint {shown['name']} was saved by {ranks}, and uploaded {uploaded}:")
    print_table(
        [("ENTRY", "TENSORS", "SIZE"), *(_entry(name, shown["tensors"]) for name in shown["entries"])]
    )
    if datasets := [(one["name"], one["dataset_id"], one["version"]) for one in shown["datasets"]]:
        say()
        print_table([("LOADER", "DATASET ID", "VERSION"), *datasets])


def _entry(entry: str, tensors: dict[str, Any]) -> tuple[str, str, str]:
    sizes = [one["size"] for name, one in tensors.items() if f"{name}.".startswith(f"{entry}.")]
    return entry, f"{len(sizes):,}", size_text(sum(sizes))


def export_run(
    history: History, path: str, step: str | None, only: str | None, overwrite: bool, as_json: bool
) -> None:
    saved, tensors = export_checkpoint(history, path, step, only, overwrite)
    url = history.store.url()
    if as_json:
        print_json({"url": url, "path": path, "kind": RUN, "step": saved.step, "tensors": tensors})
    else:
        say(f"Exported {counted(tensors, 'tensor')} of checkpoint {saved.name} of {url} to {path}.")
