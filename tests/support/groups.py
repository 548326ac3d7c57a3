"""A real process group of forked ranks."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist

from tests.support.children import Child, results


def in_group(tmp_path, size, function):
    def join(rank):
        if sys.platform == "linux":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(
            "gloo", f"file://{tmp_path}/group", timedelta(seconds=100), world_size=size, rank=rank
        )
        answer = function(rank)
        dist.barrier()
        return answer

    return results([Child(join, rank) for rank in range(size)])
