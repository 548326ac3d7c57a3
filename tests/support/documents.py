"""Datasets of documents whose tokens tell their row and their place in it."""

import numpy as np

from objds import DataConfig, DataSaver

PLACES = 10_000
EOS = 7


def document(row, length):
    return (row + 1) * PLACES + np.arange(length)


def long_tailed(count, median, seed=0, sigma=1.0):
    return np.minimum(np.random.default_rng(seed).lognormal(np.log(median), sigma, count), PLACES - 1).astype(
        int
    )


def save_documents(location, lengths, shard_bytes, first=0, name="documents", **options):
    config = DataConfig(
        **location,
        dataset_name=name,
        attributes=[("input_ids", "int32", (None,))],
        max_object_size=shard_bytes,
        **options,
    )
    with DataSaver(config) as saver:
        saver({"input_ids": [document(row, length) for row, length in enumerate(lengths, first)]})
    return config
