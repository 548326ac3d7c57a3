"""`ingest` itself: checks, the two phases, and the commit."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

from objds.config import DataConfig
from objds.config.options import whole_number
from objds.errors import ConfigError, ConflictError, IntegrityError, StoreError
from objds.format import keys
from objds.format.entries import Shard
from objds.format.refetch import exists
from objds.progress import progress_bar
from objds.store import DEFAULT_TIMEOUT
from objds.write.ingest import records
from objds.write.ingest.local import LocalEngine
from objds.write.ingest.logs import InputLogs
from objds.write.ingest.on_ray import RayEngine
from objds.write.ingest.schedule import Conversion, Engine, join_small_shards
from objds.write.ingest.shards import Destination
from objds.write.ingest.tasks import IngestJob
from objds.write.target import Target

EngineName = Literal["processes", "spawn", "ray"]

_ENGINES = get_args(EngineName)
_MAX_WORKERS = 100_000


def ingest(
    fn: Callable[[Any], Any],
    inputs: Iterable[Any],
    config: DataConfig,
    *,
    workers: int | None = None,
    engine: EngineName = "processes",
    batched: bool | None = None,
    log_name: Callable[[Any], str] | None = None,
    write_id: str | None = None,
    refresh: bool = False,
    retries: int = 2,
    cast: Literal["safe", "unsafe"] = "safe",
    ray_options: Mapping[str, Any] | None = None,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> None:
    """Run `fn` on every input in parallel, and publish all rows as one version, in input order.

    Args:
        fn: Returns a row, a batch, or an iterable of them. It may run more than once on an input.
        inputs: A finite iterable with an order, of values that pickle.
        config: The dataset.
        workers: How many tasks run at once. By default the usable cores, or the cluster's CPUs.
        engine: "processes", forked on Linux; "spawn"; or "ray".
        batched: True if `fn` gives batches, and False if rows. By default their shapes tell.
        log_name: Makes each input's rows one log, and gives its name from the input.
        write_id: Makes the job resume where it was stopped, and publishes it at most once.
        retries: Further tries for an input that fails.
        ray_options: Options of each Ray task, such as `{"num_gpus": 1}`.
        refresh, cast, single_writer, timeout, progress: As for `DataSaver`. `timeout` doesn't limit `fn`.

    Example:
        >>> ingest(tokenize, sorted(Path("texts").glob("*.txt")), config, write_id="texts-1")
    """
    if not callable(fn):
        raise ConfigError(f"ingest takes a function of one input first, not {fn!r:.80}.")
    crew = Workers.of(workers, engine, retries, ray_options, progress)
    _require_among("batched", batched, (None, True, False))
    require_cast(cast)
    inputs = _in_order(inputs)
    target = Target(config, refresh=refresh, write_id=write_id, single_writer=single_writer, timeout=timeout)
    if log_name is not None and not callable(log_name):
        raise ConfigError(f"log_name is a function of one input, such as str, not {log_name!r:.80}.")
    logs = None if log_name is None else InputLogs(list(map(log_name, inputs)), target, refresh)
    ingest_into(target, fn, inputs, crew, batched, cast, () if logs is None else ("logs",), logs=logs)


@dataclass(frozen=True)
class Workers:
    """Where and how a function runs."""

    count: int | None
    engine: str
    retries: int
    ray_options: Mapping[str, Any]
    progress: bool | None

    @classmethod
    def of(cls, count: Any, engine: Any, retries: Any, ray_options: Any, progress: bool | None) -> "Workers":
        check_engine(engine, ray_options)
        count = None if count is None else whole_number("workers", count, 1, _MAX_WORKERS)
        return cls(count, engine, whole_number("retries", retries, 0), ray_options or {}, progress)

    def start(self, job: IngestJob) -> Engine:
        return start_engine(self.engine, job, self.count, self.ray_options)


def ingest_into(
    target: Target,
    fn: Callable[[Any], Any],
    inputs: Sequence[Any],
    workers: Workers,
    batched: bool | None,
    cast: str,
    settings: tuple[Any, ...] = (),
    extra: dict[str, Any] | None = None,
    logs: InputLogs | None = None,
) -> None:
    """Convert the inputs and publish their rows. A resumed job must have the same `settings`; `extra` is committed."""
    config, write_id = target.config, target.write_id
    attempt = records.attempt_for(write_id, target.history) if write_id else keys.new_id()
    if not target.already_published:
        to = Destination(target.store, target.schema, config.compressor, config.max_object_size, attempt)
        try:
            label = f"Ingesting {config.dataset_name}"
            shards = convert(fn, inputs, to, workers, label, write_id, batched, cast, settings, logs)
            target.publish(
                attempt, shards, (), logs.tables() if logs else (), logs.check if logs else None, extra
            )
        except (IntegrityError, ConflictError):
            # Another run of the same job may have published first, and tidied this one's shards away.
            if write_id not in target.history.update().write_ids:
                raise
        finally:
            target.probe.finish()
    tidy(target, attempt, write_id)


def convert(
    fn: Callable[[Any], Any],
    inputs: Sequence[Any],
    to: Destination,
    workers: Workers,
    label: str,
    write_id: str | None,
    batched: bool | None = True,
    cast: str = "safe",
    settings: tuple[Any, ...] = (),
    logs: InputLogs | None = None,
) -> list[Shard]:
    """Uploads the rows of all inputs, in order. With a `write_id`, what an earlier run finished is kept."""
    fingerprint, finished = None, []
    if write_id:
        schema = sorted((one.name, one.type, one.shape, one.itemsize) for one in to.schema)
        fingerprint = records.fingerprint_of(inputs, schema, batched, cast, *settings)
        finished = records.finished_records(to.store, to.attempt, fingerprint, len(inputs), write_id)
    with (
        closing(
            workers.start(IngestJob(fn, to, batched, cast == "unsafe", fingerprint, logs is not None))
        ) as running,
        progress_bar(label, len(inputs), workers.progress, " inputs") as bar,
    ):
        converted = Conversion(inputs, finished, workers.retries, bar).run(running, resumable=bool(write_id))
        if logs is not None:
            logs.add([rows for record in converted for rows in record.rows])
        shards = [shard for record in converted for shard in record.shards]
        shards = join_small_shards(running, shards, to, workers.retries)
    require_present(shards, to)
    return shards


def require_cast(cast: Any) -> None:
    _require_among("cast", cast, ("safe", "unsafe"))


def _require_among(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ConfigError(f"{name} is one of {', '.join(map(repr, allowed))}, not {value!r:.80}.")


def check_engine(engine: Any, ray_options: Any) -> None:
    _require_among("engine", engine, _ENGINES)
    if ray_options is not None and (engine != "ray" or not isinstance(ray_options, Mapping)):
        raise ConfigError("ray_options is a dict such as {'num_gpus': 1}, and needs engine='ray'.")


def _in_order(inputs: Any) -> Sequence[Any]:
    if isinstance(inputs, str | bytes | os.PathLike | Mapping) or not isinstance(inputs, Iterable):
        raise ConfigError(
            f"inputs is a list of what fn is to be called with, not one {type(inputs).__name__}."
        )
    if isinstance(inputs, set | frozenset):
        raise ConfigError("inputs gives the rows their order, and a set has none. Pass sorted(inputs).")
    if hasattr(inputs, "itertuples"):
        raise ConfigError("A DataFrame would give fn its column names. Pass frame.to_dict('records').")
    return inputs if isinstance(inputs, range) else list(inputs)


def start_engine(engine: str, job: IngestJob, workers: int | None, ray_options: Mapping[str, Any]) -> Engine:
    if engine == "ray":
        return RayEngine(job, workers, ray_options)
    return LocalEngine(job, workers, "fork" if engine == "processes" and sys.platform == "linux" else "spawn")


def require_present(shards: Sequence[Shard], to: Destination) -> None:
    present = records.uploaded_shards(to.store, to.attempt)
    for shard in shards:
        if present.get(shard.key) != shard.size and not exists(to.store, shard.key, shard.size):
            raise ConflictError(
                f"{to.store.url(shard.key)} was uploaded and is not there, so nothing was published. If `objds "
                "gc` or `objds rm` removed it, run this again. A folder must be one that all workers share."
            )


def tidy(target: Target, attempt: str, write_id: str | None) -> None:
    history = target.history
    commit = history.write_ids.get(write_id) if write_id else history.attempts.get(attempt)
    # The rows are published, and a writer need not have the right to delete.
    with suppress(StoreError):
        records.remove_leftovers(target.store, attempt, commit.change.shards if commit else ())
