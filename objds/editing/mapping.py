"""`map`: a new dataset, from a function of another's rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from objds.config import DataConfig
from objds.config.data import require_config
from objds.config.options import whole_number
from objds.datatypes.sizes import is_sequence, length_of
from objds.editing.following import MapTarget, RowsChanged
from objds.editing.functions import default_batch_size, ranges_of, rows_of
from objds.editing.inference import infer_schema
from objds.editing.unchanged import UnchangedFrames, decoded_videos
from objds.errors import ConfigError, DataError, IngestError, SchemaError
from objds.loading.stages.decoders import Decoder
from objds.schema import Schema
from objds.sources.reader import Reader
from objds.store import DEFAULT_TIMEOUT
from objds.write.ingest.results import RefusedRows, dicts_of
from objds.write.ingest.run import EngineName, Workers, ingest_into, require_cast
from objds.write.ingest.shards import Destination
from objds.write.ingest.tasks import Died, Failure, IngestJob
from objds.write.target import history_of

_DECODED_FRAMES = 256


@dataclass(frozen=True)
class _Mapped:
    """Takes a range of the reader's indices, and gives batches."""

    fn: Callable[[Any], Any]
    reader: Reader
    batched: bool
    rows_changed: RowsChanged | None = None
    schema: Schema | None = None

    def __call__(self, indices: range) -> Iterator[Mapping[str, Any]]:
        batch = self.reader.take(indices)
        unchanged = UnchangedFrames(self.reader, indices, batch, self.schema)
        if self.batched:
            returned = 0
            for made in filter(_has_rows, _dicts(self.fn(batch))):
                yield (made := unchanged.compressed(made))
                returned += length_of(next(iter(made.values())))  # It has been checked by now.
            keeps_rows = returned == len(indices)
        else:
            results = [list(_dicts(self.fn(row))) for row in rows_of(batch)]
            keeps_rows = all(len(result) == 1 for result in results)
            if rows := [row for result in results for row in result]:
                yield unchanged.compressed(_batch_of(rows))
        if self.rows_changed and not keeps_rows:
            self.rows_changed.set()


class _Infer(NamedTuple):
    """Infers the schema. It runs as a task, since the function may need what only the workers have."""

    inputs: Sequence[range]
    source: Schema

    def run(self, job: IngestJob) -> Schema | None:
        batches = (batch for indices in self.inputs for batch in job.fn(indices))
        return next((infer_schema(batch, self.source) for batch in batches), None)


def map_rows(
    fn: Callable[[Any], Any],
    reader: Reader,
    config: DataConfig,
    *,
    batched: bool = True,
    batch_size: int | None = None,
    workers: int | None = None,
    engine: EngineName = "processes",
    write_id: str | None = None,
    refresh: bool = False,
    retries: int = 2,
    cast: Literal["safe", "unsafe"] = "safe",
    ray_options: Mapping[str, Any] | None = None,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: bool | None = None,
) -> None:
    """Save what a function makes of a reader's rows, in their order, as one version that records its source.

    If it returns a row for each row, their logs and anchors follow. If not, windows over the result are refused.

    Args:
        fn: Takes a dict of columns, and returns one with any number of rows, several such, or None.
        reader: A `Reader`, or a view of one. Its columns and decoders apply.
        config: Where to save. Without `attributes`, they are inferred from the first rows that `fn` returns.
        batched: With False, `fn` takes one row, and returns a row, several, or None.
        batch_size: The most rows that it is given at once; by default 1,024, or fewer if they are large.
        workers, engine, write_id, refresh, retries, cast, ray_options, single_writer, timeout, progress: As for
            `ingest`.

    Example:
        >>> objds.map(lambda b: {"tokens": tokenize(b["text"])}, Reader(texts), tokens, workers=8)
    """
    if not callable(fn):
        raise ConfigError(f"map takes a function of a batch first, not {fn!r:.80}.")
    if not isinstance(reader, Reader) or reader.transform is not None or not reader.as_dict:
        raise ConfigError(
            f"map reads an objds.Reader that gives dicts and has no transform, not {reader!r:.120}."
        )
    require_config(config)
    require_cast(cast)
    crew, view = Workers.of(workers, engine, retries, ray_options, progress), reader.view
    usual = min(
        default_batch_size(view.storage), _DECODED_FRAMES if decoded_videos(reader) else len(view) + 1
    )
    size = usual if batch_size is None else whole_number("batch_size", batch_size)
    mapped, inputs, snapshot = (
        _Mapped(fn, reader, bool(batched)),
        ranges_of(len(reader), size),
        view.storage.snapshot,
    )
    if config.attributes is None and (refresh or history_of(config, timeout).described_by is None):
        config = config.replace(attributes=_infer(mapped, inputs, config, crew, timeout))
    target = MapTarget(
        view, config, refresh=refresh, write_id=write_id, single_writer=single_writer, timeout=timeout
    )
    mapped = replace(mapped, rows_changed=target.rows_changed, schema=target.schema)
    origin = {"url": view.storage.store.url(), "dataset_id": snapshot.dataset_id, "version": snapshot.version}
    settings = (_what_it_gives(reader), bool(batched)) if write_id else ()
    ingest_into(
        target, mapped, inputs, crew, True, cast, settings, {"source": {**origin, "rows": len(reader)}}
    )


def _what_it_gives(reader: Reader) -> tuple[Any, ...]:
    """Everything that determines a reader's batches, for the job's fingerprint. Decoding functions count by name."""
    view, names, decoding = reader.view, [one.name for one in reader.attributes], reader.decoding
    rows = max((int(some.max()) + 1 for some in view.chunks()), default=0)
    decoders = [decoding.given.get(name, True) for name in names]
    return (
        view.storage.snapshot.values_digest(names, rows),
        view.digest,
        [repr(one) if isinstance(one, Decoder) or not callable(one) else _name_of(one) for one in decoders],
        (decoding.on_error, bool(reader._squeeze), bool(reader.with_index)),
    )


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _batch_of(rows: list[Mapping[str, Any]]) -> Mapping[str, Any]:
    if any(row.keys() != rows[0].keys() for row in rows):
        raise RefusedRows(f"The rows that fn returns differ in their attributes: {list(rows[0])} and others.")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _dicts(result: Any) -> Iterator[Mapping[str, Any]]:
    try:
        dicts = dicts_of([] if result is None else result)
    except DataError as error:
        raise RefusedRows(str(error)) from None
    for one in dicts:
        if not isinstance(one, Mapping):
            raise RefusedRows(
                f"fn must return dicts from attribute names to values, not {type(one).__name__}."
            )
        yield one


def _has_rows(batch: Mapping[str, Any]) -> bool:
    return not all(
        is_sequence(values) and hasattr(values, "__len__") and not length_of(values)
        for values in batch.values()
    )


def _infer(mapped: _Mapped, inputs: list[range], config: DataConfig, crew: Workers, timeout: float) -> Schema:
    job = IngestJob(mapped, Destination(config.store(timeout), (), {}, 0, ""), True, False, None)
    for _ in range(1 + crew.retries):
        with closing(replace(crew, count=1).start(job)) as engine:
            engine.submit(_Infer(inputs, tuple(mapped.reader.attributes)))
            while not (finished := engine.finished()):
                pass  # The engine reports a worker that dies.
        ((_, result),) = finished
        if result is None:
            raise DataError(
                "fn returned no rows, so the attributes can't be told. Give the config attributes=."
            )
        if not isinstance(result, Died | Failure):
            schema: Schema = result
            return schema
        if isinstance(result, Failure) and isinstance(
            error := result.error(), DataError | SchemaError | ConfigError
        ):
            raise error
    cause = f"its worker {result.how}" if isinstance(result, Died) else result.summary
    raise IngestError(f"fn failed on the first rows: {cause}\nNothing was published.") from (
        None if isinstance(result, Died) else result.error()
    )
