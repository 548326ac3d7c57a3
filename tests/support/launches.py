"""Ranks as a launcher starts them, for frameworks that make their own process group from its variables."""

import os
import sys

import torch

from tests.support.children import Child, results
from tests.support.minio import free_port


def start(size, function):
    """Each rank is a forked child that runs `function(rank)`."""
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "OMP_NUM_THREADS": 1}
    if sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = "lo"

    def join(rank):
        place = (
            {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            if size > 1
            else {}
        )
        os.environ.update({name: str(value) for name, value in (variables | place).items()})
        if state := sys.modules.get("accelerate.state"):  # Earlier tests of the parent may have made one.
            state.AcceleratorState._reset_state(reset_partial_state=True)
            state.GradientState._reset_state()
        answer = function(rank)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        return answer

    return [Child(join, rank) for rank in range(size)]


def launch(size, function):
    return results(start(size, function))
