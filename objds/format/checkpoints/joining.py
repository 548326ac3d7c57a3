"""The states of all ranks as one: pipeline stages side by side, and a note of what the ranks disagree on."""

import json
import math
import warnings

from objds.errors import DataError, ObjdsWarning
from objds.format.checkpoints import optimizers, trees
from objds.format.checkpoints.manifest import Manifest
from objds.format.checkpoints.trees import Node

AMBIGUOUS = "ambiguous"
"""Tags a tensor of a joined tree for which no rank's values can stand in for the others'. It is never stored."""

# A plain `state_dict()` doesn't say which of its tensors are buffers.
_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "_extra_state")


class Joined:
    """The joined state of all ranks. Where they differ under one name, the tree has the lowest rank's value."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._differing: list[str] = []
        distinct = dict.fromkeys(state for state, _ in manifest.ranks)
        self.tree = self._join([manifest.trees[state] for state in distinct], "")

    def differing(self, name: str | None) -> list[str]:
        """The values in or around this one that differed between ranks. Buffers don't count, as under DDP."""
        return [
            one
            for one in self._differing
            if name is None or f"{one}.".startswith(f"{name}.") or name.startswith(f"{one}.")
        ]

    def disagreement(self, name: str) -> str:
        return f"{name!r} differed between the {len(self._manifest.ranks)} ranks that saved it"

    def part(self, name: str | None, where: str) -> Node:
        """As `trees.part_of`, but refuses to pass off one rank's tensors as those of all."""
        part = trees.part_of(self.tree, name, where)
        for inner, node in trees.tensors_in(part):
            if AMBIGUOUS in node:
                whole_name = ".".join(filter(None, (name, inner)))
                raise DataError(
                    f"{where}: {self.disagreement(whole_name)}. Ask for another part, or for each rank's with "
                    "Checkpoints.read(name, rank=)."
                )
        for differing in self.differing(name)[:1]:
            self.warn(differing)
        return part

    def warn(self, name: str) -> None:
        warnings.warn(f"{self.disagreement(name)}. All get that of rank 0.", ObjdsWarning, stacklevel=3)

    def _join(self, nodes: list[Node], name: str) -> Node:
        if all(node == nodes[0] for node in nodes[1:]):
            return nodes[0]
        with_tensors = [node for node in nodes if any(trees.tensors_in(node))]
        if with_tensors and None in nodes:  # A stage without this part.
            return self._join([node for node in nodes if node is not None], name)
        if trees.about(nodes[0]).get("class") != "generator":
            if all(trees.is_tagged(node, "dict") for node in nodes):
                return self._join_dicts(optimizers.aligned(nodes), name)
            if with_tensors and all(type(node) is list and len(node) == len(nodes[0]) for node in nodes):
                columns = enumerate(zip(*nodes, strict=True))
                return [self._join(list(column), trees.joined(name, place)) for place, column in columns]
            if with_arrays := list(filter(self._holds_arrays, with_tensors)):
                self._differing.append(name)
                return _tagged(with_arrays[0])
        self._differing.append(name)
        return nodes[0]

    def _join_dicts(self, nodes: list[Node], name: str) -> Node:
        buffers = {key for node in nodes for key in trees.about(node).get("buffers", ())}
        by_key: dict[str, tuple[Node, list[Node]]] = {}
        for key, child in (pair for node in nodes for pair in node["dict"]):
            by_key.setdefault(json.dumps(key), (key, []))[1].append(child)
        items = []
        for key, values in by_key.values():
            is_buffer = isinstance(key, str) and (key in buffers or key.endswith(_BATCH_NORM_BUFFERS))
            items.append([key, values[0] if is_buffer else self._join(values, trees.joined(name, key))])
        return {**nodes[0], "dict": items}

    def _holds_arrays(self, node: Node) -> bool:
        """Whether a node holds an array. A tensor of one element counts as a number, such as a loss."""
        shapes = (self._manifest.tensors[found["tensor"]].shape for _, found in trees.tensors_in(node))
        return any(math.prod(shape) > 1 for shape in shapes)


def _tagged(node: Node) -> Node:
    if trees.is_tagged(node, "tensor"):
        return {**node, AMBIGUOUS: True}
    if isinstance(node, dict):
        return {tag: _tagged(content) for tag, content in node.items()}
    return list(map(_tagged, node)) if isinstance(node, list) else node
