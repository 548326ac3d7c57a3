"""Which parameter is which in an optimizer's state. torch goes by position, and we by name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import nn

from objds.format.checkpoints import trees
from objds.format.checkpoints.optimizers import names_in
from objds.format.checkpoints.trees import Node
from objds.torch.checkpoints.stateful import inner_optimizer, plain_name, unwrapped

Models = WeakValueDictionary[str, nn.Module]
"""Models by their dotted names in a state."""


class MismatchError(Exception):
    """An optimizer doesn't match the saved one. The message is meant to follow the optimizer's name."""


class Names(NamedTuple):
    """What an optimizer's parameters are called."""

    groups: list[list[list[str]]]
    """Each parameter's names, by group. A tied parameter has several, and one that is in no model has none."""
    known: list[str]
    """The names of all parameters of their models, in order."""

    @classmethod
    def of(cls, optimizer: Any, owners: Mapping[str, nn.Module | torch.Tensor]) -> "Names":
        trained = {id(one) for group in optimizer.param_groups for one in group["params"]}
        aliases: dict[int, list[str]] = defaultdict(list)
        known: list[str] = []
        for prefix, owner in owners.items():
            named: list[tuple[str, torch.Tensor]]
            if isinstance(owner, nn.Module):
                parameters = unwrapped(owner).named_parameters(remove_duplicate=False)
                named = [(trees.joined(prefix, plain_name(name)), one) for name, one in parameters]
            else:
                named = [(prefix, owner)]
            if any(id(one) in trained for _, one in named):
                known += [name for name, _ in named]
                for name, one in named:
                    aliases[id(one)].append(name)
        return cls([[aliases[id(one)] for one in group["params"]] for group in optimizer.param_groups], known)

    def to_save(self) -> list[list[str | None]]:
        return [[min(aliases, default=None) for aliases in group] for group in self.groups]

    def are_all_in(self, node: Node) -> bool:
        saved = set(chain.from_iterable(names_in(node)))
        return all(saved.intersection(aliases) for aliases in chain(*self.groups) if aliases)


def is_by_position(state: Any) -> bool:
    """Whether an optimizer's state has torch's usual form. A container of optimizers has its own."""
    if not (isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()):
        return False
    positions = [one for group in state["param_groups"] for one in group.get("params", [None])]
    return positions == list(range(len(positions)))


def saved_positions(optimizer: Any, names: Names, node: Node, model_order: Sequence[str]) -> list[list[int]]:
    """For each parameter by group, its position in the saved optimizer. `model_order` is the saved models'."""
    groups = [trees.fields(group) for group in trees.fields(node)["param_groups"]]
    if names.known and any(chain.from_iterable(names_in(node))):
        positions = matched(names, names_in(node))
    elif all("param_names" in group for group in (*groups, *optimizer.param_groups)):
        ours = [[[plain_name(name)] for name in group["param_names"]] for group in optimizer.param_groups]
        theirs = [list(map(plain_name, group["param_names"])) for group in groups]
        positions = matched(Names(ours, list(chain(*chain(*ours)))), theirs)
    else:
        _require_same_order(names, model_order)
        positions = matched(names, [[None] * len(group["params"]) for group in groups])
    flat = list(chain.from_iterable(positions))
    if isinstance(inner_optimizer(optimizer), torch.optim.LBFGS) and flat != sorted(flat):
        raise MismatchError("keeps one state for all its parameters, which were in another order when saved")
    return positions


def matched(ours: Names, theirs: Sequence[Sequence[str | None]]) -> list[list[int]]:
    """The saved position of each of our parameters, matched by name. Those without a name are paired in order."""
    counts = list(map(len, ours.groups)), list(map(len, theirs))
    other_groups = MismatchError(
        f"has groups of {counts[0]} parameters here, and {counts[1]} in the checkpoint"
    )
    if len(ours.groups) != len(theirs):
        raise other_groups
    known, everywhere, numbers = set(ours.known), set(chain.from_iterable(theirs)), count()
    positions = []
    for group, saved in zip(ours.groups, theirs, strict=True):
        left = {next(numbers): name for name in saved}
        by_name: dict[str | None, list[int]] = defaultdict(list)
        for position, name in left.items():
            by_name[name].append(position)
        found = [next((by_name[name].pop(0) for name in aliases if by_name[name]), -1) for aliases in group]
        for position in found:
            left.pop(position, None)
        unmatched = [place for place, position in enumerate(found) if position < 0]
        for name in (name for place in unmatched for name in group[place] if name in everywhere):
            raise MismatchError(f"has {name!r} in another group than the checkpoint has")
        if unmatched and len(unmatched) != len(left):
            raise other_groups
        for place, (position, name) in zip(unmatched, left.items(), strict=False):
            if name in known:
                raise MismatchError(f"trains {name!r} in the checkpoint, but not here")
            found[place] = position
        positions.append(found)
    return positions


def _require_same_order(names: Names, model_order: Sequence[str]) -> None:
    saved = set(model_order)
    for group in names.groups:
        trained = {aliases[0] for aliases in group if aliases} & saved
        ours, theirs = ([name for name in order if name in trained] for order in (names.known, model_order))
        if ours != theirs:
            raise MismatchError(
                "was saved without its parameters' names, from a model whose layers were built in another "
                "order (build them in that order, load, and save again)"
            )
