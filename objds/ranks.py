"""This process's place in a job. Imports no framework: a process group exists only once torch is loaded."""

import os
import sys
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from objds.checks import whole_number
from objds.errors import ConfigError

MAX_RANKS = 2**24
_MOST_DECODING_THREADS = 16  # More would mostly wait for the GIL, and each holds a batch.


@dataclass(frozen=True)
class Cluster:
    """This process's rank, and the number of ranks on each node. A node's ranks are consecutive."""

    rank: int = 0
    nodes: tuple[int, ...] = (1,)

    @property
    def world_size(self) -> int:
        return sum(self.nodes)

    @property
    def node(self) -> int:
        return sum(end <= self.rank for end in accumulate(self.nodes))

    @property
    def node_ranks(self) -> range:
        first = sum(self.nodes[: self.node])
        return range(first, first + self.nodes[self.node])


class RankFinder:
    """Finds the rank and world size: from the arguments, else the process group, else torchrun's variables.

    They are looked up at each use: Lightning starts its process group after the loaders are built.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        ranks_per_node: int | None = None,
        *,
        use_group: bool = True,
    ) -> None:
        self._rank = None if rank is None else whole_number("rank", rank, least=0)
        self.given_size = None if world_size is None else whole_number("world_size", world_size, 1, MAX_RANKS)
        self._per_node = None if ranks_per_node is None else whole_number("ranks_per_node", ranks_per_node)
        self._use_group = use_group

    @property
    def world_size(self) -> int:
        return self.given_size or self._job_size() or 1

    @property
    def rank(self) -> int:
        rank = self.known_rank()
        if rank is None:
            raise ConfigError(
                f"The job has {self.world_size} ranks, but this process doesn't know its own. Pass rank= and "
                "world_size=, or set RANK."
            )
        if not 0 <= rank < self.world_size:
            raise ConfigError(f"rank is {rank}, but world_size is {self.world_size}: ranks count from 0.")
        return rank

    def known_rank(self) -> int | None:
        if self._rank is not None:
            return self._rank
        if self.world_size == 1:
            return 0
        return int(group.get_rank()) if (group := self._group()) else launcher_variable("RANK")

    @property
    def is_whole_group(self) -> bool:
        """Whether the ranks are exactly those of the process group, so that they can use its collectives."""
        group = self._group()
        return bool(group and 1 < group.get_world_size() == self.world_size and group.get_rank() == self.rank)

    def guess(self) -> Cluster | None:
        """The cluster, if it is known without asking the other ranks."""
        if self.known_rank() is None:
            return None
        if self.is_whole_group and (launcher_variable("LOCAL_WORLD_SIZE") is None or not self._even_nodes()):
            return None
        return self.alone()

    def alone(self) -> Cluster:
        """The cluster as the arguments and variables describe it, without communication.

        All ranks must find the same nodes.
        """
        rank, world_size = self.rank, self.world_size
        local = self._per_node or launcher_variable("LOCAL_WORLD_SIZE")
        if not local or world_size == 1:
            return Cluster(rank, (world_size,))
        processes = world_size if self._per_node else self._job_size() or max(world_size, local)
        if processes % local or not (self._per_node or self._even_nodes()):
            raise ConfigError(
                f"This node has {local} of the job's {processes} ranks, so the nodes differ in size. For a loader, "
                "start the process group first, or unset LOCAL_WORLD_SIZE on every node; for a stream, pass "
                "ranks_per_node=1."
            )
        # With model parallelism there are fewer readers than processes, on the same nodes.
        nodes = processes // local
        return Cluster(rank, (1,) * world_size if world_size % nodes else (world_size // nodes,) * nodes)

    def _group(self) -> Any:
        dist = sys.modules.get("torch.distributed") if self._use_group else None
        return dist if dist and dist.is_available() and dist.is_initialized() else None

    def _job_size(self) -> int | None:
        return int(group.get_world_size()) if (group := self._group()) else launcher_variable("WORLD_SIZE")

    def _even_nodes(self) -> bool:
        local, nodes = launcher_variable("LOCAL_WORLD_SIZE"), launcher_variable("GROUP_WORLD_SIZE")
        if not local or not (size := self._job_size()):
            return True
        return local * nodes == size if nodes else size % local == 0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def decoding_threads(cluster: Cluster) -> int:
    """This rank's share of its node's cores. A launcher may have bound it to that share already."""
    usable, ranks = usable_cores(), len(cluster.node_ranks)
    is_bound = ranks > 1 and usable * ranks == os.cpu_count()
    return max(1, min(usable if is_bound else usable // ranks, _MOST_DECODING_THREADS))


def launcher_variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text in ("", "-1"):  # Some launchers mark a single process with -1.
        return None
    if not text.isdecimal():
        raise ConfigError(f"The environment variable {name} must be a whole number, not {text!r}.")
    return int(text)
