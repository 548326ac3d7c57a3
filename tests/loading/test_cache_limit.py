"""The ways to batch and the kinds of source keep to a cache that holds a third of the data."""

from contextlib import suppress

import numpy as np
import pytest

from objds import Crops, Mix, Reader, Windows
from tests.support.numbered import joined
from tests.support.saving import save_columns

ROWS, LIMIT = 3000, 4 * 2**20
NOTES = 2**16  # The limit leaves out the cache's own notes, and its plans.
LENGTHS = np.random.default_rng(0).integers(950, 1000, ROWS)
BUDGET = {"max_tokens": 4000, "length": "tokens"}


@pytest.fixture(scope="module")
def config(minio):
    columns = {
        "number": np.arange(ROWS),
        "group": np.arange(ROWS) % 3,
        "tokens": [row * 1000 + np.arange(length, dtype="int32") for row, length in enumerate(LENGTHS)],
    }
    return save_columns(minio.location(), columns, logs=[ROWS // 10] * 10, max_object_size=2**16)


def halves(rows):
    return Mix({"first": rows.select(slice(ROWS // 2)), "second": rows.select(slice(ROWS // 2, None))})


WAYS = {
    "groups": lambda rows: (rows, {"batch_size": 4, "group_by": "group"}),
    "weights under a budget": lambda rows: (rows, BUDGET | {"weights": np.ones(ROWS)}),
    "a budget over a mix of a mix": lambda rows: (Mix({"inner": halves(rows)}), BUDGET),
    "drawn windows": lambda rows: (
        Windows(rows, {"number": 0, "tokens": 0}, per_log=300),
        {"batch_size": 16},
    ),
    "crops": lambda rows: (Crops(rows, (100,)), {"batch_size": 16}),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cache_limit is .* too small for the pieces")
@pytest.mark.parametrize("way", WAYS)
def test_an_epoch_keeps_to_the_limit(config, tmp_path, way):
    reader = Reader(config, cache_folder_path=tmp_path, cache_limit=LIMIT)
    source, options = WAYS[way](reader)
    numbers, peak = [], 0
    with source.batches(mode="epochs", **options) as stream:
        for step in range(stream.steps_per_epoch):
            batch, mask = next(stream)
            numbers.append(batch["number"][mask].tolist())
            for number, tokens in zip(batch["number"], batch["tokens"], strict=True):
                assert tokens[0] // 1000 == number and (np.diff(tokens) == 1).all()
            if not step % 20:
                peak = max(peak, disk_use(tmp_path))
    assert sorted(joined(numbers)) == list(range(ROWS))
    assert LIMIT // 8 < peak <= LIMIT + NOTES


def disk_use(folder):
    """Of the files that two scans in a row find, since a scan is not instant."""
    first, second = sizes_in(folder), sizes_in(folder)
    return sum(min(size, second.get(path, 0)) for path, size in first.items())


def sizes_in(folder):
    sizes = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            sizes[path] = min(status.st_size, 512 * status.st_blocks)
    return sizes
