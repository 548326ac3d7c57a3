"""The engine of a Ray cluster."""

import time
from collections.abc import Mapping
from typing import Any

from objds.errors import ConfigError, import_extra
from objds.write.ingest.tasks import Died, IngestJob, Task, run_task

_POLL_SECONDS = 0.5


class RayEngine:
    def __init__(self, job: IngestJob, workers: int | None, options: Mapping[str, Any]) -> None:
        self._ray: Any = import_extra("ray", "ray", 'engine="ray"')
        # Left to itself, Ray would start a cluster here, open to the network.
        if not self._ray.is_initialized():
            raise ConfigError('engine="ray" runs on the cluster that you connect to. Call ray.init() first.')
        self.workers = workers or max(1, int(self._ray.cluster_resources().get("CPU", 1)))
        try:
            # Retries are the scheduler's, which finds the input at fault.
            self._remote = self._ray.remote(**{"name": "objds.ingest", **options, "max_retries": 0})(run_task)
        except (TypeError, ValueError, AssertionError) as error:
            raise ConfigError(f"Ray refuses these ray_options: {error}") from error
        try:
            self._job = self._ray.put(job)
        except TypeError as error:
            raise ConfigError(f"fn can't be sent to Ray's workers: {error}") from error
        self._tasks: dict[Any, Task] = {}
        counts = {"CPU": options.get("num_cpus", 1), "GPU": options.get("num_gpus")}
        self._needs = {
            name: count for name, count in {**counts, **(options.get("resources") or {})}.items() if count
        }
        self._timeout = job.to.store.timeout
        self._last_possible = time.monotonic()

    @property
    def running(self) -> int:
        return len(self._tasks)

    def submit(self, task: Task) -> None:
        try:
            self._tasks[self._remote.remote(self._job, task)] = task
        except TypeError as error:
            raise ConfigError(f"The inputs can't be sent to Ray's workers: {error}") from error

    def finished(self) -> list[tuple[Any, Any]]:
        ready, _ = self._ray.wait(list(self._tasks), timeout=_POLL_SECONDS)
        self._require_a_node(made_progress=bool(ready))
        return [(self._tasks.pop(reference), self._result(reference)) for reference in ready]

    def close(self) -> None:
        while self._tasks:
            self._ray.cancel(self._tasks.popitem()[0], force=True)

    def _require_a_node(self, made_progress: bool) -> None:
        """Raise if no node can run the tasks, where Ray would wait for ever. An autoscaling cluster gets `timeout`."""
        now = time.monotonic()
        if made_progress:
            self._last_possible = now
        elif now - self._last_possible > self._timeout:
            nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
            if not any(
                all(has.get(name, 0) >= count for name, count in self._needs.items()) for has in nodes
            ):
                raise ConfigError(
                    f"After {self._timeout:g} s, the Ray cluster has no node with {self._needs}. Change "
                    "ray_options, add such a node, or raise timeout."
                )
            self._last_possible = now

    def _result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except (errors.RayTaskError, errors.RuntimeEnvSetupError, errors.TaskUnschedulableError) as error:
            raise ConfigError(
                f"Ray's workers can't run this job. They need objds, and all that fn imports: {error}"
            ) from error
        except errors.RayError as error:
            return Died(f"died ({type(error).__name__}: {str(error).strip()[:300]})")
