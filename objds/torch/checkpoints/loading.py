"""One load: match a checkpoint to the caller's objects, refuse all that differs, and only then change them."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch

from objds.errors import ConfigError, SchemaError, UnknownNameError
from objds.format.checkpoints import trees
from objds.format.checkpoints.joining import AMBIGUOUS, Joined
from objds.format.checkpoints.manifest import Manifest, StoredTensor
from objds.format.checkpoints.optimizers import names_in, rearranged
from objds.format.checkpoints.trees import Node, joined
from objds.format.digest import damaged
from objds.store import Store
from objds.torch.checkpoints import tensors
from objds.torch.checkpoints.fetching import fill
from objds.torch.checkpoints.group import RankGroup
from objds.torch.checkpoints.optimizers import MismatchError, Models, Names, is_by_position, saved_positions
from objds.torch.checkpoints.stateful import (
    Stateful,
    buffer_slots,
    inner_optimizer,
    partitioned,
    set_global_generators,
    stateful,
)
from objds.torch.checkpoints.values import decode, dtype_named

_PROBLEMS_SHOWN = 12
_USE_AS_MANY_RANKS = "(load on as many ranks, or choose one with rank=)"

Targets = dict[int, torch.Tensor]
"""The tensor that each saved one is loaded into, by the `id` of its node."""


class Load:
    """Every rank of the group calls each public method.

    On as many ranks as saved, each gets its own state, and looks in the others' only for what that lacks.
    """

    def __init__(
        self,
        store: Store,
        manifest: Manifest,
        where: str,
        group: RankGroup,
        threads: int | None,
        rank: int | None,
    ) -> None:
        self._store, self._manifest, self._where = store, manifest, where
        self._group, self._threads = group, threads
        saved_by = len(manifest.ranks)
        if rank is not None and rank >= saved_by:
            raise ConfigError(f"{where} has no rank {rank}: it was saved by {saved_by}.")
        self._is_chosen = rank is not None
        self._rank = group.rank if rank is None and saved_by == group.size else rank
        self._fills: dict[Any, tuple[str, torch.Tensor, StoredTensor]] = {}
        self._problems: list[str] = []
        self._surplus: dict[str, str] = {}
        """Saved entries that this rank doesn't use, each with the error to report if no other rank does."""
        self._taken: set[str] = set()
        self._owners: dict[str, torch.nn.Module | torch.Tensor] = {}
        self._optimizers: list[tuple[Any, Stateful, Node, str]] = []
        self._trials: list[Callable[[], object]] = []
        """Loads that only their object can validate, such as a loader's state. They are tried first, and undone."""
        self._undo: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []

    @cached_property
    def entries(self) -> list[str]:
        return [str(key) for key, _ in trees.children(self._tree(None))]

    def keys_of(self, name: str) -> set[str]:
        return set(trees.fields(trees.part_of(self._tree(name), name, self._where)))

    def values(self, names: Sequence[str | None]) -> list[Any]:
        """The saved values of these names, as new objects with their tensors on the CPU."""
        made: list[Callable[[], Any]] = []

        def fetch() -> None:
            made.extend(self._promise(self._part(name), {}) for name in names)
            self._fetch()

        self._group.agree(fetch)
        return [make() for make in made]

    def generators(self) -> dict[str, Any] | None:
        """This rank's global generators. An added rank has none."""
        made = self._promise_generators()
        self._group.agree(self._fetch)
        return made()

    def into(self, state: MutableMapping[str, Any], models: Models) -> None:
        """Load in place. `models` name optimizers' parameters; those in `state` are added to them."""
        self._owners.update(models)
        surplus = self._group.exchange(lambda: self._match(state), _union)
        taken = surplus and self._group.exchange(lambda: [*self._taken.intersection(surplus)], _union)
        self._group.agree(lambda: self._refuse_problems(set(taken)))
        try:
            self._group.agree(lambda: _run(self._trials))
            self._group.agree(self._fetch)
        except BaseException:
            _run(self._undo[::-1])
            raise
        self._group.agree(lambda: _run(self._last))
        models.update({name: one for name, one in self._owners.items() if isinstance(one, torch.nn.Module)})

    @cached_property
    def _joined(self) -> Joined:
        return Joined(self._manifest)

    def _tree(self, name: str | None) -> Node:
        """The state in which to look for this name."""
        if self._rank is not None:
            own = self._manifest.state(self._rank)
            if name is None or self._is_chosen or _found(own, name) is not None:
                return own
        return self._joined.tree

    def _part(self, name: str | None) -> Node:
        tree = self._tree(name)
        if self._rank is None or tree is not self._manifest.state(self._rank):
            return self._joined.part(name, self._where)
        return trees.part_of(tree, name, self._where)

    def _of_all_stages(self, name: str, own: Node) -> Node:
        """The saved state of all pipeline stages, for a model or optimizer whose layers have moved between ranks."""
        found = None if self._is_chosen else _found(self._joined.tree, name)
        return own if found is None else found[0]

    def _match(self, state: MutableMapping[str, Any]) -> list[str]:
        """Match a state to the checkpoint without changing it.

        Returns the saved names that this rank has no object for.
        """
        for key in state:
            if (found := _found(self._tree(str(key)), str(key))) is None:
                self._problems.append(f"{key!r} is not in the checkpoint")
            else:
                self._entry(state, key, found[0], str(key))
        for optimizer in self._optimizers:  # After the models, which name their parameters.
            self._optimizer(*optimizer)
        own = self._manifest.state(min(self._group.rank, len(self._manifest.ranks) - 1))
        if not self._problems and {str(key) for key, _ in trees.children(own)} <= set(map(str, state)):
            generators = self._promise_generators()
            self._last.append(lambda: set_global_generators(generators()))
        return list(self._surplus)

    def _refuse_problems(self, taken: set[str]) -> None:
        problems = self._problems + [text for what, text in self._surplus.items() if what not in taken]
        if problems:
            raise self._misfit(problems)

    def _misfit(self, problems: list[str]) -> SchemaError:
        shown, more = problems[:_PROBLEMS_SHOWN], len(problems) - _PROBLEMS_SHOWN
        return SchemaError(
            f"{self._where} doesn't fit, so nothing was loaded: {'; '.join(shown)}"
            + (f"; and {more:,} more." if more > 0 else ".")
        )

    def _fetch(self) -> None:
        targets = [(target, stored) for _, target, stored in self._fills.values()]
        fill(self._store, self._manifest, targets, self._threads)
        self._fills.clear()

    def _differed(self, name: str) -> list[str]:
        return self._joined.differing(name) if self._rank is None else []

    def _entry(self, parent: Any, key: Any, node: Node, name: str) -> None:
        live = parent[key]
        if holder := stateful(live):
            if isinstance(live, torch.nn.Module):
                self._module(live, holder, node, name)
            elif isinstance(live, torch.optim.Optimizer):
                self._optimizers.append((live, holder, node, name))
            elif holder.is_generator and self._differed(name):
                self._own_generator(holder, name)
            else:
                self._object(holder, node, name)
            return
        if tensors.is_dense(live):
            self._owners[name] = live
            self._bind(live, node, name, {})
        elif _holds_objects(live):
            for inner, child in self._pairs(live, node, name, exact=True):
                self._entry(live, inner, child, joined(name, inner))
            return
        elif hasattr(parent, "__setitem__"):
            made = self._promise(node, {}, name)
            self._last.append(lambda: parent.__setitem__(key, made()))
        else:
            self._problems.append(f"{name!r} lies in a {type(parent).__name__}, so it can't be replaced")
        if self._differed(name) and not self._group.rank:
            self._trials.append(lambda: self._joined.warn(name))

    def _own_generator(self, holder: Stateful, name: str) -> None:
        """Restore a generator from this rank's own state. An added rank keeps its own, so that no two draw alike."""
        rank = self._group.rank
        if rank < len(self._manifest.ranks) and (found := _found(self._manifest.state(rank), name)):
            made = self._promise(found[0], {})
            self._last.append(lambda: holder.set(made()))

    def _object(self, holder: Stateful, node: Node, name: str) -> None:
        targets: Targets = {}
        if not self._suits(holder, node, name):
            return
        known = len(self._problems)
        self._bind_all(holder.get(), node, name, targets)
        if len(self._problems) > known:
            return
        made = self._promise(node, targets, name)

        def attempt() -> None:
            before = copy.deepcopy(holder.get())
            holder.set(made())
            self._undo.append(partial(holder.set, before))

        if any(trees.tensors_in(node)):
            self._last.append(lambda: holder.set(made()))
        else:
            self._trials.append(attempt)

    def _suits(self, holder: Stateful, node: Node, name: str, also: str = "") -> bool:
        ours, theirs = (holder.about or {}).get("class"), trees.about(node).get("class")
        if ours and theirs and theirs not in (ours, also):
            self._problems.append(f"{name!r} is {ours} here, and {theirs} in the checkpoint")
        elif differing := self._differed(name):
            self._problems.append(f"{self._joined.disagreement(differing[0])} {_USE_AS_MANY_RANKS}")
        else:
            return True
        return False

    def _module(self, live: torch.nn.Module, holder: Stateful, node: Node, name: str) -> None:
        self._owners[name] = live
        own, slots = holder.get(), buffer_slots(live)
        if not own.keys() <= trees.fields(node).keys():
            node = self._of_all_stages(name, node)
        unset = dict.fromkeys(trees.fields(node).keys() & slots.keys() - own.keys())
        targets: Targets = {}
        made, resized = {}, {}
        for key, child in self._pairs(own | unset, node, name, exact=True):
            target, is_tensor = own.get(key), trees.is_tagged(child, "tensor")
            if key in slots and is_tensor:  # As under DDP, the buffers of rank 0 count.
                child = {tag: content for tag, content in child.items() if tag != AMBIGUOUS}
                stored = self._manifest.tensors[child["tensor"]]
                if target is None or (tensors.is_dense(target) and target.shape != stored.shape):
                    target, resized[key] = None, stored
            if tensors.is_dense(target) and not key.endswith("_extra_state"):
                self._bind(target, child, joined(name, key), targets)
            made[key] = self._promise(child, targets, joined(name, key))
        if resized:
            self._trials.append(lambda: self._try_resizing(holder, slots, resized, name))
        self._last.append(lambda: holder.set({key: make() for key, make in made.items()}))

    def _try_resizing(
        self, holder: Stateful, slots: dict[str, Any], resized: dict[str, StoredTensor], name: str
    ) -> None:
        """Some modules give their buffers the saved shape as they load, as quantization's observers do."""

        def restore(owner: torch.nn.Module, slot: str, buffer: Any, values: Any) -> None:
            owner._buffers[slot] = buffer
            if buffer is not None:
                buffer.data = values

        def shapes() -> dict[str, Any]:
            now = holder.get()
            return {key: tuple(now[key].shape) if key in now else None for key in resized}

        before = shapes()
        for owner, slot in map(slots.__getitem__, resized):
            buffer = owner._buffers[slot]
            self._undo.append(
                partial(restore, owner, slot, buffer, None if buffer is None else buffer.clone())
            )
        saved = {key: _empty(stored) for key, stored in resized.items()}
        fill(self._store, self._manifest, [(saved[key], resized[key]) for key in saved], self._threads)
        with suppress(RuntimeError):  # torch's refusal of the others
            holder.set(holder.get() | saved)
        if problems := [
            f"{joined(name, key)!r} is {before[key]} here, and {resized[key].shape} in the checkpoint"
            for key, shape in shapes().items()
            if shape != resized[key].shape
        ]:
            raise self._misfit(problems)

    def _optimizer(self, live: Any, holder: Stateful, node: Node, name: str) -> None:
        own = holder.get()
        if not is_by_position(own):
            self._object(holder, node, name)
            return
        names = Names.of(live, self._owners)
        if names_in(node) and not names.are_all_in(node):
            node = self._of_all_stages(name, node)
        if not {"state", "param_groups"} <= trees.fields(node).keys():
            self._problems.append(f"{name!r} is not an optimizer in the checkpoint")
            return
        if not self._suits(holder, node, name, also=type(inner_optimizer(live)).__name__):
            return
        try:
            order = [] if names_in(node) else [path for path, _ in trees.tensors_in(self._tree(None))]
            positions = saved_positions(live, names, node, order)
        except MismatchError as error:
            self._problems.append(f"{name!r} {error}")
            return
        if self._has_parameters(holder, node, name, positions):
            targets: Targets = {}
            node = self._bind_moments(live, own, _for_parameters(node, positions), name, targets)
            made = self._promise(node, targets, name)
            self._last.append(lambda: holder.set(made()))

    def _has_parameters(self, holder: Stateful, node: Node, name: str, positions: list[list[int]]) -> bool:
        flat, known = list(chain.from_iterable(positions)), len(self._problems)
        labels, used = dict(enumerate(chain.from_iterable(names_in(node)))), set(flat)
        for position in range(_parameter_count(node)):
            what = f"{name}@{labels.get(position) or (self._group.rank, position)}"
            if position in used:
                self._taken.add(what)
            else:
                label = labels.get(position) or position
                self._surplus[what] = f"parameter {label!r} of {name!r} is only in the checkpoint"
        ours, theirs = (
            list(chain.from_iterable(about.get("parameters", ())))
            for about in (holder.about or {}, trees.about(node))
        )
        for place, (here, position) in enumerate(zip(ours, flat, strict=True)):
            if theirs and None not in (here, there := theirs[position]) and here != there:
                self._problems.append(
                    f"parameter {place} of {name!r} is {tuple(here)} here, and {tuple(there)} in the checkpoint"
                )
        return len(self._problems) == known

    def _bind_moments(self, live: Any, own: dict[str, Any], node: Node, name: str, targets: Targets) -> Node:
        """Allocate a fresh optimizer's state tensors to load into, on their parameters' devices and sharded alike."""
        parameters = dict(enumerate(one for group in live.param_groups for one in group["params"]))
        if (zero := partitioned(live)) is not None:
            mine = {id(one) for group in zero.optim.param_groups for one in group["params"]}
            places = iter(parameters)
            groups = [[next(places) for _ in group["params"]] for group in live.param_groups]
            node = rearranged(
                node, [[at if id(parameters[at]) in mine else None for at in g] for g in groups]
            )
        for place, moments in trees.children(trees.fields(node)["state"]):
            for key, child in trees.fields(moments).items() if type(place) is int else ():
                if not trees.is_tagged(child, "tensor") or key == "step":
                    continue
                stored, parameter = self._manifest.tensors[child["tensor"]], parameters[place]
                there = own["state"].get(place, {}).get(key)
                if tensors.is_dense(there) and there.shape == stored.shape:
                    self._bind(there, child, f"{name}.state.{place}.{key}", targets)
                elif tensors.is_dense(parameter) and parameter.shape == stored.shape:
                    fresh = torch.empty_like(parameter.detach(), dtype=dtype_named(stored.dtype))
                    self._bind(fresh, child, f"{name}.state.{place}.{key}", targets)
        return node

    def _pairs(self, live: Any, node: Node, name: str, exact: bool) -> list[tuple[Any, Node]]:
        """The keys of a dict or list that the checkpoint has too, each with its node."""
        keys = list(live) if isinstance(live, Mapping) else list(range(len(live)))
        saved = {_plain_key(key): child for key, child in trees.children(node)}
        for key in keys:
            if key not in saved and (exact or _holds_objects(live[key])):
                self._problems.append(f"{joined(name, key)!r} is not in the checkpoint")
        known = set(keys)
        for key, child in saved.items() if exact else ():
            # With its number: another rank's tensor of this name may be another one.
            what = f"{joined(name, key)}@{child['tensor'] if trees.is_tagged(child, 'tensor') else ''}"
            if key in known:
                self._taken.add(what)
            else:
                self._surplus[what] = f"{joined(name, key)!r} is only in the checkpoint"
        return [(key, saved[key]) for key in keys if key in saved]

    def _bind_all(self, own: Any, node: Node, name: str, targets: Targets) -> None:
        """Load into the tensors of an object's present state. It takes all else through `load_state_dict`."""
        if tensors.is_dense(own):
            if not own.ndim and tensors.identity(own) in self._fills:
                # Scalars often start as one tensor and part later, as the rates of a SequentialLR do.
                own = torch.empty_like(own)
            if own.numel():  # An empty one stands for what is yet to be collected.
                self._bind(own, node, name, targets)
        elif isinstance(own, Mapping | list | tuple) and _holds_objects(own):
            for key, child in self._pairs(own, node, name, exact=False):
                self._bind_all(own[key], child, joined(name, key), targets)

    def _bind(self, target: torch.Tensor, node: Node, name: str, targets: Targets) -> None:
        if not trees.is_tagged(node, "tensor"):
            self._problems.append(f"{name!r} is no dense tensor in the checkpoint")
            return
        stored = self._manifest.tensors[node["tensor"]]
        dtype, targets[id(node)] = dtype_named(stored.dtype), target
        if AMBIGUOUS in node:
            self._problems.append(f"{self._joined.disagreement(name)} {_USE_AS_MANY_RANKS}")
            return
        if target.shape != stored.shape:
            problem = f"is {tuple(target.shape)} here, and {stored.shape} in the checkpoint"
        elif dtype.itemsize != stored.itemsize:
            raise damaged(self._where, f"it gives {stored.dtype} {stored.itemsize} bytes")
        elif target.dtype != dtype and not (target.dtype.is_floating_point and dtype.is_floating_point):
            problem = f"is {tensors.dtype_name(target.dtype)} here, and {stored.dtype} in the checkpoint"
        elif target.is_meta:
            problem = "is on the meta device, so call to_empty() first"
        elif obstacle := tensors.obstacle(target):
            problem = obstacle
        elif not tensors.local_part(target).numel():
            return
        else:
            other, _, loaded = self._fills.setdefault(tensors.identity(target), (name, target, stored))
            if loaded == stored:
                return
            problem = f"is tied to {other!r} here, but differs from it in the checkpoint"
        self._problems.append(f"{name!r} {problem}")

    def _promise(self, node: Node, targets: Targets, name: str = "") -> Callable[[], Any]:
        """A function that gives the node's value once its tensors are fetched."""
        for inner, found in trees.tensors_in(node):
            if id(found) not in targets:
                fresh = _empty(self._manifest.tensors[found["tensor"]])
                self._bind(fresh, found, ".".join(filter(None, (name, inner))), targets)
        return lambda: decode(node, lambda found: targets[id(found)])

    def _promise_generators(self) -> Callable[[], dict[str, Any] | None]:
        rank = self._group.rank
        return self._promise(
            self._manifest.generators(rank) if rank < len(self._manifest.ranks) else None, {}
        )


def _found(tree: Node, name: str) -> tuple[Node] | None:
    """The node of this name in a 1-tuple, since None is a value too; or None if there is none."""
    try:
        return (trees.find(tree, name),)
    except UnknownNameError:
        return None


def _union(told: list[list[str]]) -> list[list[str]]:
    return [sorted(set().union(*told))] * len(told)


def _run(steps: list[Callable[[], object]]) -> None:
    for step in steps:
        step()


def _empty(stored: StoredTensor) -> torch.Tensor:
    return torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device="cpu")


def _parameter_count(optimizer: Node) -> int:
    return sum(len(trees.fields(group)["params"]) for group in trees.fields(optimizer)["param_groups"])


def _for_parameters(optimizer: Node, positions: list[list[int]]) -> Node:
    is_same = list(chain.from_iterable(positions)) == list(range(_parameter_count(optimizer)))
    return optimizer if is_same else rearranged(optimizer, positions)


def _plain_key(key: Node) -> Any:
    return decode(key, lambda _: torch.empty(0))


def _holds_objects(value: Any) -> bool:
    """Whether anything in it is loaded in place."""
    if isinstance(value, Mapping | list | tuple) and not stateful(value):
        return any(map(_holds_objects, value.values() if isinstance(value, Mapping) else value))
    return tensors.is_dense(value) or stateful(value) is not None
