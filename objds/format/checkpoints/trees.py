"""A saved state as JSON. Lists and plain values are themselves, and every other value is a tagged object."""

from collections.abc import Callable, Iterator
from typing import Any

from objds.errors import UnknownNameError

Node = Any
MAX_DEPTH = 64
_ID_DIGITS_IN_A_MIX = 8


def is_tagged(node: Node, tag: str) -> bool:
    return isinstance(node, dict) and tag in node


def joined(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def children(node: Node) -> list[tuple[Any, Node]]:
    """A node's children, with their keys or positions. Keys other than text and numbers are nodes themselves."""
    if is_tagged(node, "dict"):
        return [(key, child) for key, child in node["dict"]]
    if isinstance(node, dict):
        node = next((node[tag] for tag in ("tuple", "sparse", "quantized") if tag in node), None)
    return list(enumerate(node)) if isinstance(node, list) else []


def fields(node: Node) -> dict[str, Node]:
    """The children whose keys are text."""
    return {key: child for key, child in children(node) if type(key) is str}


def about(node: Node) -> dict[str, Any]:
    """What was noted of the object whose state this is."""
    return node["about"] if is_tagged(node, "about") else {}


def walk(node: Node, name: str = "") -> Iterator[tuple[str, Node]]:
    """A node and all below it, with their dotted names."""
    yield name, node
    for key, child in children(node):
        yield from walk(child, joined(name, key))


def tensors_in(node: Node) -> Iterator[tuple[str, Node]]:
    return ((path, found) for path, found in walk(node) if is_tagged(found, "tensor"))


def renumbered(node: Node, number: Callable[[int], int]) -> Node:
    if isinstance(node, list):
        return [renumbered(child, number) for child in node]
    if isinstance(node, dict):
        return {tag: number(one) if tag == "tensor" else renumbered(one, number) for tag, one in node.items()}
    return node


def find(tree: Node, name: str) -> Node:
    """The node with this dotted name. A model's keys hold dots, so a submodule is all the keys with its prefix."""
    below = [(str(key), child) for key, child in children(tree)]
    for key, child in below:
        if key == name:
            return child
    for key, child in below:
        if name.startswith(f"{key}."):
            try:
                return find(child, name[len(key) + 1 :])
            except UnknownNameError:
                continue
    if inside := [[key[len(name) + 1 :], child] for key, child in below if key.startswith(f"{name}.")]:
        return {"dict": inside}
    raise UnknownNameError(f"Nothing is named {name!r}.")


def part_of(tree: Node, name: str | None, where: str) -> Node:
    try:
        return tree if name is None else find(tree, name)
    except UnknownNameError:
        there = ", ".join(repr(key) for key, _ in children(tree)[:20])
        raise UnknownNameError(f"{where} holds nothing named {name!r}. It has {there}.") from None


def datasets_in(tree: Node) -> list[dict[str, Any]]:
    """The dataset versions that loaders' states name. A mix's has only the start of each source's id."""
    found = []
    for name, node in walk(tree):
        state = fields(node)
        read = [(name, state.get("dataset_id"), state.get("version"))]
        for source, progress in children(state.get("sources")) if "order_version" in state else ():
            match progress:
                case [str(identity), version, *_]:
                    read.append((joined(name, source), identity[:_ID_DIGITS_IN_A_MIX], version))
        found += [
            {"name": reader, "dataset_id": dataset_id, "version": version}
            for reader, dataset_id, version in read
            if type(dataset_id) is str and type(version) is int
        ]
    return found
