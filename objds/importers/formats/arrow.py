"""Arrow's own files and streams as parts: Feather, and what Hugging Face's `save_to_disk` writes."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import pyarrow as pa

from objds.importers.files.places import Place, SourceFile
from objds.importers.finding.recognising import refuse_lookalike
from objds.importers.surveying.survey import Survey, reading
from objds.importers.tabular.partitions import constants_of
from objds.importers.tabular.table import ArrowSource, add_sources


def survey_arrow(files: Sequence[SourceFile], survey: Survey) -> None:
    sources = []
    for file, constants in zip(files, constants_of(files, survey), strict=True):
        refuse_lookalike(path := file.path)
        with reading(path), _opened(path) as (schema, _):
            batches, sample = partial(_batches, path), partial(_sample, path)
            sources.append(ArrowSource(str(path), schema, None, batches, sample, constants))
    add_sources(sources, survey)


@contextmanager
def _opened(path: Place) -> Iterator[tuple[Any, Iterator[Any]]]:
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        with (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options) as reader:
            yield (
                reader.schema,
                iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches)),
            )


def _batches(path: Place, names: list[str]) -> Any:
    with _opened(path) as (_, batches):
        for records in batches:
            for name in names:
                records.column(name).validate(full=True)  # The file's offsets are used as they are.
            yield records


def _sample(path: Place, name: str) -> Any:
    with closing(_batches(path, [name])) as batches:
        return next((records.column(name) for records in batches if records.num_rows), None)
