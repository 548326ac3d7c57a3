"""A folder of images, with a subfolder for each class."""

import io
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from objds.errors import DataError, import_extra
from objds.importers.batches import BATCH_BYTES, Batch
from objds.importers.finding import SourceFile, is_hidden, natural
from objds.importers.options import flags, listing
from objds.importers.survey import Part, Survey, reading
from objds.schema import DataAttribute

CLASSES_FILE = "classes.json"
_BATCH_ROWS = 1024


def survey_images(folders: Sequence[Path], files: Sequence[SourceFile], survey: Survey) -> None:
    options = survey.options
    labels = _labels(folders, files, survey)
    schema = [DataAttribute("image", "image"), *([DataAttribute("label", "int64")] if labels else [])]
    if options.select:  # most people want (image, label), so the path comes only when asked for
        schema.append(DataAttribute("path", "str"))
    schema = [attribute for attribute in schema if options.wants(attribute.name)]
    sizes = []
    for file in files:
        with reading(file.path):
            sizes.append(file.path.stat().st_size)

    def batch(run: Sequence[SourceFile]) -> Batch:
        values: dict[str, Callable[[], Any]] = {
            "image": lambda: [_read_image(file) for file in run],
            "label": lambda: np.array([labels[file.name.partition("/")[0]] for file in run], "int64"),
            "path": lambda: [file.name for file in run],
        }
        return {attribute.name: values[attribute.name]() for attribute in schema}

    def read() -> Iterator[Batch]:
        start = pending = 0
        for stop, size in enumerate(sizes, 1):
            pending += size
            if pending >= BATCH_BYTES or stop - start == _BATCH_ROWS or stop == len(sizes):
                yield batch(files[start:stop])
                start, pending = stop, 0

    survey.parts.append(Part(", ".join(map(str, folders)), tuple(schema), len(files), sum(sizes), read))


def _labels(folders: Sequence[Path], files: Sequence[SourceFile], survey: Survey) -> dict[str, int]:
    loose = [file.name for file in files if "/" not in file.name]
    if len(loose) == len(files):
        survey.note("The images are in no subfolders, so they get no label.")
        return {}
    if loose:
        raise DataError(
            f"{len(loose):,} images lie beside the class folders, and so have no class. "
            f"Move them into one, or leave them out with {flags('--skip', loose, 5)}"
        )
    # Empty folders count too, so that a split which lacks a class numbers the others alike.
    found = {
        entry.name for folder in filter(Path.is_dir, folders) for entry in folder.iterdir() if entry.is_dir()
    }
    names = [name for name in found if not is_hidden(name) and name not in survey.options.skip]
    # Rows that are stored already keep their labels.
    classes = list(
        dict.fromkeys([*map(str, survey.stored_json(CLASSES_FILE, list)), *sorted(names, key=natural)])
    )
    survey.files[CLASSES_FILE] = lambda: [json.dumps(classes).encode()]
    survey.note(f"Labels number the {len(classes):,} classes in {CLASSES_FILE}: {listing(classes, 5)}.")
    if all(file.name.count("/") > 1 for file in files):
        survey.note("Every image is in a deeper folder. If those are the classes, import each split alone.")
    return {name: label for label, name in enumerate(classes)}


def _read_image(file: SourceFile) -> bytes:
    pillow = import_extra("PIL.Image", "image", "Importing images")
    with reading(file.path):
        encoded = file.path.read_bytes()
    try:
        pillow.open(io.BytesIO(encoded)).verify()
    except Exception as error:  # Pillow's plugins raise many kinds
        why = (
            "is not an image" if isinstance(error, pillow.UnidentifiedImageError) else f"is damaged ({error})"
        )
        raise DataError(
            f"{file.path} {why}. Replace it, or leave it out with {flags('--skip', [file.name])}"
        ) from error
    return encoded
