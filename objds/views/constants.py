"""What imports keep about logs besides their rows: constants, and named sets. Both are files of the dataset."""

import json
import zipfile
from typing import Any

import numpy as np

from objds.fetching.storage import RowStorage
from objds.views.coordinates import foreign_file

LOG_SETS_FILE = "log_sets.json"
EACH, SHARED = "each/", "shared/"


def constants_file(stem: str) -> str:
    """The name of the file with the constants of the logs `stem/0`, `stem/1` and so on."""
    return f"constants/{stem}.npz"


def constants_of(storage: RowStorage, log: str) -> dict[str, np.ndarray]:
    stem, _, number = log.rpartition("/")
    file = storage.snapshot.files.get(constants_file(stem))
    if file is None or not number.isdecimal():
        return {}
    path = storage.file_path(file)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return {
                name.partition("/")[2]: arrays[name][int(number), ...].copy()
                if name.startswith(EACH)
                else arrays[name]
                for name in arrays.files
            }
    except (ValueError, TypeError, IndexError, EOFError, zipfile.BadZipFile) as error:
        raise foreign_file(storage, file.name) from error


def log_sets_of(storage: RowStorage) -> dict[str, list[str]]:
    if (file := storage.snapshot.files.get(LOG_SETS_FILE)) is None:
        return {}
    raw = storage.side_table(file)
    try:
        return parse_log_sets(json.loads(raw))
    except (ValueError, RecursionError) as error:
        raise foreign_file(storage, file.name) from error


def parse_log_sets(sets: Any) -> dict[str, list[str]]:
    if not isinstance(sets, dict) or not all(
        isinstance(names, list) and all(isinstance(name, str) for name in names) for names in sets.values()
    ):
        raise ValueError("it holds no lists of names")
    return sets
