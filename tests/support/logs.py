"""Datasets of logs whose rows carry their own number, plus one, so that no real value looks like padding."""

import numpy as np

from objds import DataConfig, DataSaver

ATTRIBUTES = [("number", "int64", ()), ("obs/state", "float32", (3,)), ("ok", "bool", (1,))]
ROW_BYTES = 21
ZLIB = {"complib": "zlib", "complevel": 1}


def rows_of(rows):
    rows = np.asarray(rows, np.int64)
    state = (rows[..., None] + np.array([1, 1.25, 1.5])).astype(np.float32)
    return {"number": rows + 1, "obs/state": state, "ok": rows % 23 != 7}


def logs_config(location, rows_per_shard=16, **options):
    return DataConfig(
        **location,
        dataset_name="logs",
        attributes=ATTRIBUTES,
        max_object_size=rows_per_shard * ROW_BYTES,
        **options,
    )


def save_logs(location, lengths, rows_per_shard=16, **options):
    """Logs named by their number. The anchors "thirds" are every third row of each."""
    config, start = logs_config(location, rows_per_shard, **options), 0
    with DataSaver(config) as saver:
        for number, length in enumerate(lengths):
            saver.append_log(
                str(number), rows_of(range(start, start + length)), {"thirds": range(0, length, 3)}
            )
            start += length
    return config
