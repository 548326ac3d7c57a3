"""Checks that all ranks of a process group mean to read the same, and learns their nodes."""

import itertools
import json
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from objds.errors import ConfigError
from objds.ranks import Cluster, launcher_variable

Store = Any  # torch's stubs lack its timeout, and its values as bytes.


def agree(plan: dict[str, Any], group: dist.ProcessGroup | None = None) -> Cluster:
    """Compare `plan` with those of all other ranks, and learn their nodes. A collective call.

    It goes through the group's store: an NCCL collective hangs where no rank has chosen its GPU yet.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    stores = dist.distributed_c10d
    store = stores._get_default_store() if group is None else stores._get_process_group_store(group)
    answer = json.dumps([plan, socket.gethostname(), launcher_variable("LOCAL_WORLD_SIZE")])
    try:
        turn = _judge(store, size, answer, _verdict) if rank == 0 else _answer(store, rank, answer)
        problem, nodes = json.loads(store.get(f"objds/{turn}/verdict"))
        if store.add(f"objds/{turn}/told", 1) == size:
            store.set(f"objds/{turn}/all told", "")
        if rank == 0:  # It may host the store, which must last until the others have read from it.
            store.get(f"objds/{turn}/all told")
    except (RuntimeError, TimeoutError) as error:
        raise ConfigError(
            f"Not all {size} ranks began this loader within the process group's timeout. A loader that only one "
            "rank reads needs rank=0, world_size=1."
        ) from error
    if problem:
        raise ConfigError(problem)
    return Cluster(rank, tuple(nodes))


def meet(topic: str) -> tuple[Store, int]:
    """A namespace in the group's store, and a fresh number that all ranks get. A collective call."""
    store = torch._C._distributed_c10d.PrefixStore(topic, dist.distributed_c10d._get_default_store())
    rank = dist.get_rank()
    return store, _answer(store, rank, "0") if rank else _judge(store, dist.get_world_size(), "0", len)


def _judge(store: Store, size: int, own: str, rule: Callable[[list[Any]], Any]) -> int:
    """Rank 0's side: open a new round, and publish the verdict once all ranks have answered in it."""
    turn: int = store.add("objds/turn", 1)
    answers = [json.loads(store.get(f"objds/{turn}/{rank}") if rank else own) for rank in range(size)]
    store.set(f"objds/{turn}/verdict", json.dumps(rule(answers)))
    store.add(f"objds/{turn}/judged", 1)
    return turn


def _answer(store: Store, rank: int, answer: str) -> int:
    """Another rank's side: answer in each open round until one has a verdict.

    torchrun's store outlives a restart, so the latest turn may be one that an earlier rank 0 left open.
    """
    began, answered = time.monotonic(), None
    while (waited := time.monotonic() - began) < store.timeout.total_seconds():
        turn: int = store.add("objds/turn", 0)
        if store.add(f"objds/{turn}/judged", 0):
            if turn == answered:
                return turn
        elif turn != answered:
            store.set(f"objds/{turn}/{rank}", answer)
            answered = turn
        time.sleep(min(0.002 + waited / 10, 1))
    raise TimeoutError


def _verdict(answers: list[Any]) -> tuple[str | None, list[int]]:
    """What the ranks disagree on, and the number of ranks on each node."""
    first = answers[0][0]
    for rank, (other, *_) in enumerate(answers):
        if differing := [
            key for key in first | other if key != "version" and other.get(key) != first.get(key)
        ]:
            return _disagreement(first, other, rank, differing), []
    sizes: list[int] = []
    for (_, local), ranks in itertools.groupby(answer[1:] for answer in answers):
        count = len(list(ranks))
        sizes += [local] * (count // local) if local and count % local == 0 else [count]
    return None, sizes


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
    if "sources" in differing:
        ours, theirs = first.get("sources", {}), other.get("sources", {})
        name = next(name for name in ours | theirs if ours.get(name) != theirs.get(name))
        return (
            f"The mixes of ranks 0 and {rank} differ in the source {name!r}. Give every rank the same version and "
            "view of it, and the same state."
        )
    values = "; ".join(f"{key} is {first.get(key)!r} and {other.get(key)!r}" for key in differing)
    return f"The loaders of ranks 0 and {rank} differ: {values}. Give every rank the same options and state."
