"""A loader's place among the data-parallel ranks. Processes that hold parts of one model read the same rows."""

import math
import sys
from contextlib import suppress
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from objds.errors import ConfigError
from objds.ranks import RankFinder
from objds.torch.callers import frames_in

_LIGHTNING = (
    "lightning.pytorch.trainer.trainer",
    "lightning.fabric.fabric",
    "pytorch_lightning.trainer.trainer",
    "lightning_fabric.fabric",
)


class DataParallel(RankFinder):
    """Finds the data-parallel rank: from the arguments or the mesh, else Lightning or Accelerate, else the process."""

    def __init__(self, rank: int | None, world_size: int | None, mesh: DeviceMesh | None) -> None:
        self._group_name = None
        if mesh is not None:
            _check_mesh(mesh, rank, world_size)
            rank, world_size, self._group_name = (
                mesh.get_local_rank(),
                mesh.size(),
                mesh.get_group().group_name,
            )
        super().__init__(rank, world_size)
        self.is_given = rank is not None or world_size is not None
        self.is_lightnings = self._is_frameworks = False

    @property
    def world_size(self) -> int:
        self.ask_frameworks()
        return super().world_size

    @property
    def is_whole_group(self) -> bool:
        self.ask_frameworks()
        return self._is_frameworks or super().is_whole_group

    @property
    def mesh_group(self) -> Any:
        """The mesh's process group. Only its name is stored, so that a loader can be pickled."""
        if self._group_name is None or not (dist := self._group()):
            return None
        return dist.distributed_c10d._resolve_process_group(self._group_name)

    def ask_frameworks(self) -> None:
        """Ask Lightning or Accelerate for the ranks.

        The answer is kept, as Lightning is reachable only while it calls.
        """
        if self.is_given or self.is_lightnings or not (dist := self._group()):
            return
        share = _lightnings_share()
        self.is_lightnings = share is not None
        share = share or _accelerates_share(dist.get_rank(), dist.get_world_size())
        if share and share[1] != dist.get_world_size():
            (self._rank, self.given_size), self._is_frameworks = share, True


def accelerates_state() -> Any:
    """Accelerate's shared state, or None until an `Accelerator` has been made."""
    module = sys.modules.get("accelerate.state")
    return module.AcceleratorState() if module and module.is_initialized() else None


def _lightnings_share() -> tuple[int, int] | None:
    for frame in frames_in(*_LIGHTNING):
        with suppress(AttributeError, RuntimeError):  # No parallel strategy, or one that has no mesh yet.
            if share := frame.f_locals.get("self").strategy.distributed_sampler_kwargs:  # type: ignore[union-attr]
                return share["rank"], share["num_replicas"]
    return None


def _accelerates_share(rank: int, processes: int) -> tuple[int, int] | None:
    state = accelerates_state()
    mesh = getattr(state, "ds_device_mesh", None) or getattr(state, "device_mesh", None)
    if mesh is None:
        return None
    replicas = math.prod(mesh[name].size() for name in ("cp", "tp") if name in mesh.mesh_dim_names)
    return rank // replicas, processes // replicas


def _check_mesh(mesh: object, rank: int | None, world_size: int | None) -> None:
    if rank is not None or world_size is not None:
        raise ConfigError("mesh= gives the rank and the world_size. Leave them out.")
    if not isinstance(mesh, DeviceMesh):
        raise ConfigError(f"mesh is the data-parallel dimension of a DeviceMesh, not {mesh!r:.80}.")
    if mesh.ndim != 1:
        raise ConfigError(
            f"mesh has {mesh.ndim} dimensions, {mesh.mesh_dim_names}. Pass the data-parallel one, such as "
            'mesh["dp"], or join several with mesh["dp_replicate", "dp_shard"]._flatten().'
        )
