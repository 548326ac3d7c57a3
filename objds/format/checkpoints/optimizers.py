"""A saved optimizer. Its state is keyed by the parameters' positions, and `about` has their names."""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

from objds.format.checkpoints import trees
from objds.format.checkpoints.trees import Node


def names_in(node: Node) -> list[list[str | None]]:
    """The parameters' names in the checkpoint, by group. Empty if it has none."""
    names: list[list[str | None]] = trees.about(node).get("names", [])
    return names


def rearranged(node: Node, groups: Sequence[Sequence[int | None]]) -> Node:
    """The optimizer over other parameters, each given as its old position, or None if it had none."""
    old_positions = list(chain.from_iterable(groups))
    saved, positions = trees.fields(node), count()
    moved = {old: new for new, old in enumerate(old_positions)}
    state = [
        [moved[key] if type(key) is int else key, child]
        for key, child in trees.children(saved["state"])
        if type(key) is not int or key in moved
    ]
    param_groups = []
    for settings, group in zip(saved["param_groups"], groups, strict=True):
        kept = [pair for pair in settings["dict"] if pair[0] not in ("params", "param_names")]
        param_groups.append({"dict": [*kept, ["params", [next(positions) for _ in group]]]})
    changed = {"state": {"dict": state}, "param_groups": param_groups}
    return {**node, "dict": [[key, changed.get(str(key), child)] for key, child in node["dict"]]}


def aligned(nodes: list[Node]) -> list[Node]:
    """The optimizers of pipeline stages, each over the parameters of all. Any other nodes stay as they are."""
    names = list(map(names_in, nodes))
    kinds = {(trees.about(node).get("class"), len(own)) for node, own in zip(nodes, names, strict=True)}
    if len(kinds) > 1 or all(own == names[0] for own in names) or None in chain(*chain(*names)):
        return nodes
    shapes: list[dict[str | None, Any]] = [{} for _ in names[0]]
    for node, own in zip(nodes, names, strict=True):
        for known, group, its_shapes in zip(shapes, own, node["about"]["parameters"], strict=True):
            known.update(zip(group, its_shapes, strict=True))
    about = {
        **nodes[0]["about"],
        "names": [list(group) for group in shapes],
        "parameters": [list(group.values()) for group in shapes],
    }
    found = []
    for node, own in zip(nodes, names, strict=True):
        positions = count()
        places = [{name: next(positions) for name in group} for group in own]
        groups = [list(map(place.get, group)) for place, group in zip(places, shapes, strict=True)]
        found.append({**rearranged(node, groups), "about": about})
    return found
