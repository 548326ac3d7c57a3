"""One load: match a checkpoint to the caller's objects, refuse all that differs, and only then change them."""

import copy
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch

from objds.errors import ObjdsWarning, SchemaError, UnknownNameError
from objds.format.digest import damaged
from objds.format.runs import trees
from objds.format.runs.manifest import Manifest, StoredTensor
from objds.format.runs.trees import Node, joined
from objds.store import Store
from objds.torch.checkpoints import tensors
from objds.torch.checkpoints.fetching import fill
from objds.torch.checkpoints.group import Group
from objds.torch.checkpoints.stateful import Stateful, plain_name, set_global_generators, stateful, unwrapped
from objds.torch.checkpoints.values import decode, dtype_named

_PROBLEMS_SHOWN = 12

Targets = dict[int, torch.Tensor]
"""By the `id` of a tensor's node: where it is loaded to."""


class Load:
    def __init__(self, store: Store, manifest: Manifest, where: str, group: Group, threads: int) -> None:
        self._store, self._manifest, self._where = store, manifest, where
        self._group, self._threads = group, threads
        self._same_ranks = len(manifest.ranks) == group.size
        self.tree = manifest.state(group.rank if self._same_ranks else 0)
        self._fills: dict[Any, tuple[str, torch.Tensor, StoredTensor]] = {}
        self._problems: list[str] = []
        self._light: list[tuple[Stateful, Any]] = []
        """Objects whose state has no tensors, such as loaders. Only they know whether it fits."""
        self._undo: list[Callable[[], object]] = []
        self._last: list[Callable[[], object]] = []

    def value(self, name: str | None) -> Any:
        """A new value, with its tensors on the CPU."""
        made = self._promise(trees.part_of(self.tree, name, self._where), {})
        self.fetch()
        return made()

    def match(self, state: MutableMapping[str, Any]) -> None:
        """Changes nothing."""
        for key in state:
            try:
                node = trees.find(self.tree, str(key))
            except UnknownNameError:
                self._problems.append(f"{key!r} is not in the checkpoint")
            else:
                self._entry(state, key, node, str(key))
                self._warn_if_ranks_differed(state[key], node, str(key))
        if self._problems:
            shown, more = self._problems[:_PROBLEMS_SHOWN], len(self._problems) - _PROBLEMS_SHOWN
            raise SchemaError(
                f"{self._where} doesn't fit, so nothing was loaded: {'; '.join(shown)}"
                + (f"; and {more:,} more." if more > 0 else ".")
            )
        is_whole_run = {str(key) for key, _ in trees.children(self.tree)} <= set(map(str, state))
        if is_whole_run and self._group.rank < len(self._manifest.ranks):
            generators = self._promise(self._manifest.generators(self._group.rank), {})
            self._last.append(lambda: set_global_generators(generators()))

    def load_light(self) -> None:
        for holder, value in self._light:
            before = copy.deepcopy(holder.get())
            holder.set(value)
            self._undo.append(partial(holder.set, before))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def fetch(self) -> None:
        targets = [(target, stored) for _, target, stored in self._fills.values()]
        fill(self._store, self._manifest, targets, self._threads)

    def finish(self) -> None:
        for step in self._last:
            step()

    def _entry(self, parent: Any, key: Any, node: Node, name: str) -> None:
        live = parent[key]
        if holder := stateful(live):
            self._object(live, holder, node, name)
        elif tensors.is_dense(live):
            self._bind(live, node, name, {})
        elif _holds_objects(live):
            for inner, child in self._pairs(live, node, name, exact=True):
                self._entry(live, inner, child, joined(name, inner))
        elif hasattr(parent, "__setitem__"):
            made = self._promise(node, {})
            self._last.append(lambda: parent.__setitem__(key, made()))
        else:
            self._problems.append(f"{name!r} lies in a {type(parent).__name__}, so it can't be replaced")

    def _object(self, live: Any, holder: Stateful, node: Node, name: str) -> None:
        targets: Targets = {}
        own, known = holder.get(), len(self._problems)
        if holder.about and trees.is_tagged(node, "about"):
            self._compare(holder.about, node["about"], name)
        if isinstance(live, torch.nn.Module):
            for key, child in self._pairs(own, node, name, exact=True):
                if tensors.is_dense(own[key]) and not key.endswith("_extra_state"):
                    self._bind(own[key], child, joined(name, key), targets)
        elif isinstance(live, torch.optim.Optimizer):
            self._optimizer(live, own, node, name, targets)
        else:
            self._bind_all(own, node, name, targets)
        if len(self._problems) > known:
            return
        made = self._promise(node, targets)
        if any(trees.tensors_in(node)) or isinstance(live, torch.nn.Module | torch.optim.Optimizer):
            self._last.append(lambda: holder.set(made()))
        else:
            self._light.append((holder, made()))

    def _compare(self, own: dict[str, Any], saved: dict[str, Any], name: str) -> None:
        if own["class"] != saved.get("class"):
            self._problems.append(
                f"{name!r} is {own['class']} here, and {saved.get('class')} in the checkpoint"
            )
        ours, theirs = own.get("parameters", []), saved.get("parameters", [])
        if (counts := list(map(len, ours))) != list(map(len, theirs)):
            self._problems.append(
                f"{name!r} has groups of {counts} parameters here, and {list(map(len, theirs))} in the checkpoint"
            )
            return
        shapes = ([tuple(shape) for group in side for shape in group] for side in (ours, theirs))
        for place, (here, there) in enumerate(zip(*shapes, strict=True)):
            if here != there:
                self._problems.append(
                    f"parameter {place} of {name!r} is {here} here, and {there} in the checkpoint"
                )

    def _optimizer(self, live: Any, own: dict[str, Any], node: Node, name: str, targets: Targets) -> None:
        """A fresh one has no tensors to load into, so they are made where its parameters lie, sharded alike."""
        saved = {key: child for key, child in trees.children(node) if isinstance(key, str)}
        if not {"state", "param_groups"} <= saved.keys():
            self._problems.append(f"{name!r} is not an optimizer in the checkpoint")
            return
        parameters = dict(enumerate(one for group in live.param_groups for one in group["params"]))
        for place, moments in trees.children(saved["state"]):
            for key, child in trees.children(moments) if type(place) is int and place in parameters else ():
                if not trees.is_tagged(child, "tensor") or not isinstance(key, str) or key == "step":
                    continue
                stored, parameter = self._manifest.tensors[child["tensor"]], parameters[place]
                there = own["state"].get(place, {}).get(key)
                if tensors.is_dense(there) and there.shape == stored.shape:
                    self._bind(there, child, f"{name}.state.{place}.{key}", targets)
                elif parameter.shape == stored.shape:
                    fresh = torch.empty_like(parameter.detach(), dtype=dtype_named(stored.dtype))
                    self._bind(fresh, child, f"{name}.state.{place}.{key}", targets)

    def _pairs(self, live: Any, node: Node, name: str, exact: bool) -> list[tuple[Any, Node]]:
        """The keys of a dict or list that the checkpoint has too, each with its node."""
        keys = list(live) if isinstance(live, Mapping) else list(range(len(live)))
        saved = {_plain_key(key): child for key, child in trees.children(node)}
        for key in keys:
            if key not in saved and (exact or _holds_objects(live[key])):
                self._problems.append(f"{joined(name, key)!r} is not in the checkpoint")
        if exact:
            known = set(keys)
            self._problems += [
                f"{joined(name, k)!r} is only in the checkpoint" for k in saved if k not in known
            ]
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
        if target.shape != stored.shape:
            problem = f"is {tuple(target.shape)} here, and {stored.shape} in the checkpoint"
        elif dtype.itemsize != stored.itemsize:
            raise damaged(self._where, f"it gives {stored.dtype} {stored.itemsize} bytes")
        elif target.dtype != dtype and not (target.dtype.is_floating_point and dtype.is_floating_point):
            problem = f"is {tensors.dtype_name(target.dtype)} here, and {stored.dtype} in the checkpoint"
        elif target.is_meta:
            problem = "is on the meta device, so call to_empty() first"
        elif tensors.is_partial(target):
            problem = "is a partial sum"
        elif not tensors.local_part(target).numel():
            return
        else:
            other, _, loaded = self._fills.setdefault(tensors.identity(target), (name, target, stored))
            if loaded == stored:
                return
            problem = f"is tied to {other!r} here, but differs from it in the checkpoint"
        self._problems.append(f"{name!r} {problem}")

    def _promise(self, node: Node, targets: Targets) -> Callable[[], Any]:
        """Gives the node's value once `fetch` has run."""
        for name, found in trees.tensors_in(node):
            if id(found) not in targets:
                stored = self._manifest.tensors[found["tensor"]]
                fresh = torch.empty(stored.shape, dtype=dtype_named(stored.dtype), device="cpu")
                self._bind(fresh, found, name, targets)
        return lambda: decode(node, lambda found: targets[id(found)])

    def _warn_if_ranks_differed(self, live: Any, node: Node, name: str) -> None:
        """A model's buffers may: under DDP those of rank 0 count."""
        if self._same_ranks or self._group.rank:
            return
        is_model = isinstance(live, torch.nn.Module)
        buffers = {plain_name(key) for key, _ in unwrapped(live).named_buffers()} if is_model else set()

        def essence(found: Node) -> Any:
            return [pair for pair in trees.children(found) if pair[0] not in buffers] if is_model else found

        for tree in {state: self._manifest.trees[state] for state, _ in self._manifest.ranks}.values():
            try:
                is_same = essence(trees.find(tree, name)) == essence(node)
            except UnknownNameError:
                is_same = False
            if not is_same:
                ranks = len(self._manifest.ranks)
                message = (
                    f"{name!r} differed between the {ranks} ranks that saved it. All get that of rank 0."
                )
                warnings.warn(message, ObjdsWarning, stacklevel=2)
                return


def _plain_key(key: Node) -> Any:
    return decode(key, lambda _: torch.empty(0))


def _holds_objects(value: Any) -> bool:
    """Whether anything in it is loaded in place."""
    if isinstance(value, Mapping | list | tuple) and not stateful(value):
        return any(map(_holds_objects, value.values() if isinstance(value, Mapping) else value))
    return tensors.is_dense(value) or stateful(value) is not None
