"""The names that a dataset's labels stand for."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from objds.errors import ConfigError, DataError
from objds.fetching.storage import RowStorage

CLASSES_FILE = "classes.json"
LABEL = "label"

Classes = dict[str, list[str]]
"""By attribute, the name of each number."""


def classes_by_attribute(storage: RowStorage) -> Classes:
    file = storage.snapshot.files.get(CLASSES_FILE)
    if file is None:
        return {}
    with suppress(ValueError, RecursionError):
        return parse_classes(json.loads(storage.side_table(file)))
    raise DataError(
        f"The file {CLASSES_FILE!r} of {storage.store.url()} is neither a list of names nor such lists by "
        "attribute. Read it with get_filetype_from_key."
    )


def label_of(classes: Classes, columns: Sequence[str]) -> list[str]:
    """The classes of the one column that has any; among several, those of `label`."""
    labels = [name for name in classes if name in columns] or list(classes)
    if len(labels) > 1 and LABEL not in labels:
        raise ConfigError(f"Each of {labels} has classes. Open the dataset with one of them in columns=.")
    return classes[LABEL if LABEL in labels else labels[0]] if labels else []


def parse_classes(stored: Any) -> Classes:
    """The classes in a `classes.json`. A plain list belongs to the attribute `label`."""
    by_name = {LABEL: stored} if isinstance(stored, list) else stored
    if not isinstance(by_name, dict) or not all(isinstance(names, list) for names in by_name.values()):
        raise ValueError("it holds no lists of names")
    return {name: list(map(str, names)) for name, names in by_name.items()}


def encode_classes(classes: Classes) -> bytes:
    return json.dumps(classes[LABEL] if list(classes) == [LABEL] else classes).encode()
