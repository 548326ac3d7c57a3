"""A small dataset to edit: eight rows make a shard."""

import numpy as np

from objds import DataConfig, DataEditor, DataSaver, Reader

ROWS = 40
ATTRIBUTES = [("number", "int64", ()), ("label", "uint8", ()), ("blob", "uint8", (503,))]


def append(config, numbers, **options):
    numbers = np.asarray(numbers)
    with DataSaver(config, **options) as saver:
        saver({"number": numbers, "label": numbers % 10, "blob": np.stack(list(map(blob_of, numbers)))})


def blob_of(number):
    return np.random.default_rng(number).integers(256, size=503, dtype="uint8")


def saved(location, rows=ROWS, rows_per_shard=8):
    config = DataConfig(
        **location, dataset_name="d", attributes=ATTRIBUTES, max_object_size=512 * rows_per_shard
    )
    append(config, range(rows))
    return config


def column(config, name="number", **options):
    with Reader(config, columns=[name], **options) as reader:
        return [one.tolist() if hasattr(one, "tolist") else one for one in reader[:][name]]


def edited(config, change, **options):
    with DataEditor(config, **options) as edit:
        change(edit)
    return edit.commit()
