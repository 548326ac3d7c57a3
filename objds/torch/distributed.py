"""Finds this process's place in a job, and checks that all ranks mean to read the same."""

import itertools
import os
import socket
from typing import Any

import torch.distributed as dist

from objds.checks import whole_number
from objds.errors import ConfigError
from objds.order.steps import Cluster


class Placement:
    """Rank and size come from the arguments, else the process group, else torchrun's variables.

    They are looked up at each use: Lightning starts its process group after the loaders are built.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else whole_number("rank", rank, least=0)
        self._world_size = None if world_size is None else whole_number("world_size", world_size, least=1)

    @property
    def world_size(self) -> int:
        return self._world_size or _job_size() or 1

    @property
    def rank(self) -> int:
        rank = self._known_rank()
        if rank is None:
            raise ConfigError(
                f"The job has {self.world_size} ranks, but this process doesn't know its own. Pass rank=, "
                "set RANK, or start the process group first."
            )
        if not 0 <= rank < self.world_size:
            raise ConfigError(f"rank is {rank}, but world_size is {self.world_size}: ranks count from 0.")
        return rank

    def _known_rank(self) -> int | None:
        if self._rank is not None:
            return self._rank
        if self._world_size == 1:
            return 0
        rank = dist.get_rank() if _in_group() else _variable("RANK")
        return 0 if rank is None and self.world_size == 1 else rank

    @property
    def is_whole_group(self) -> bool:
        """Whether every process of the group runs this loader, so that they can talk."""
        return _in_group() and 1 < dist.get_world_size() == self.world_size and dist.get_rank() == self.rank

    def guess(self) -> Cluster | None:
        """The cluster, if it is known without asking the other ranks."""
        if self._known_rank() is None:
            return None
        if self.is_whole_group and (_variable("LOCAL_WORLD_SIZE") is None or not _even_nodes()):
            return None
        return self.alone()

    def alone(self) -> Cluster:
        """The cluster as the variables describe it. Every rank must come to the same nodes."""
        rank, world_size, local = self.rank, self.world_size, _variable("LOCAL_WORLD_SIZE")
        if not local or world_size == 1:
            return Cluster(rank, (world_size,))
        processes = _job_size() or max(world_size, local)
        if not _even_nodes() or processes % local:
            raise ConfigError(
                f"LOCAL_WORLD_SIZE is {local} here, so the nodes of this job of {processes} ranks differ in "
                "size. Start the process group first, or unset LOCAL_WORLD_SIZE on every node."
            )
        # With model parallelism there are fewer readers than processes, on the same nodes.
        nodes = processes // local
        return Cluster(rank, (1,) * world_size if world_size % nodes else (world_size // nodes,) * nodes)

    def agree(self, plan: dict[str, Any]) -> Cluster:
        """Compare `plan` with those of all other ranks, and learn their nodes. A collective call."""
        node = (socket.gethostname(), _variable("LOCAL_WORLD_SIZE"))
        answers: list[Any] = [None] * self.world_size
        dist.all_gather_object(answers, (plan, node))
        plans, nodes = zip(*answers, strict=True)
        for rank, other in enumerate(plans):
            if differing := [key for key in plan if key != "version" and other[key] != plans[0][key]]:
                raise ConfigError(_disagreement(plans[0], other, rank, differing))
        sizes: list[int] = []
        for (_, local), ranks in itertools.groupby(nodes):
            count = len(list(ranks))
            sizes += [local] * (count // local) if local and count % local == 0 else [count]
        return Cluster(self.rank, tuple(sizes))


def _disagreement(first: dict[str, Any], other: dict[str, Any], rank: int, differing: list[str]) -> str:
    if "dataset_id" in differing:
        return (
            f"Ranks 0 and {rank} opened different datasets (ids {first['dataset_id']} and "
            f"{other['dataset_id']}). Open the same one everywhere, or pass rank=0, world_size=1."
        )
    if "content" in differing:
        return (
            f"Ranks opened different rows: rank 0 has version {first['version']} and rank {rank} has version "
            f"{other['version']}. Open the dataset with version={min(first['version'], other['version'])} "
            "on every rank."
        )
    if "view" in differing:
        return (
            f"Ranks opened different rows: the view has {first['rows']} rows on rank 0 and {other['rows']} "
            f"others on rank {rank}. Apply the same select() and filter() on every rank; the loader splits."
        )
    values = "; ".join(f"{key} is {first[key]!r} and {other[key]!r}" for key in differing)
    return f"The loaders of ranks 0 and {rank} differ: {values}. Give every rank the same options and state."


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _job_size() -> int | None:
    return dist.get_world_size() if _in_group() else _variable("WORLD_SIZE")


def _even_nodes() -> bool:
    local, nodes, size = _variable("LOCAL_WORLD_SIZE"), _variable("GROUP_WORLD_SIZE"), _job_size()
    if not local or not size:
        return True
    return local * nodes == size if nodes else size % local == 0


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        # Some launchers mark a single process with -1.
        if text == "-1":
            return None
        raise ConfigError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text) if text else None
