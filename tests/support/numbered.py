"""Datasets whose rows carry their own number, so that a test can tell which rows it got, and if they're right."""

import numpy as np

from objds import DataConfig, DataSaver


def payload(numbers, width):
    return (np.asarray(numbers)[:, None] * 31 + np.arange(width) * 7).astype(np.uint8)


def save_numbered(location, rows, rows_per_shard, *, width=8, name="numbered", first=0, **options):
    config = DataConfig(
        **location,
        dataset_name=name,
        attributes=[("number", "int64", ()), ("payload", "uint8", (width,))],
        max_object_size=rows_per_shard * (8 + width),
        **options,
    )
    numbers = np.arange(first, first + rows)
    with DataSaver(config) as saver:
        saver({"number": numbers, "payload": payload(numbers, width)})
    return config


def numbers_in(batches):
    """The numbers of each batch's rows, which are checked on the way."""
    found = []
    for numbers, values in batches:
        assert (values.numpy() == payload(numbers.numpy(), values.shape[1])).all()
        found.append(numbers.tolist())
    return found


def joined(lists):
    return [item for one in lists for item in one]
