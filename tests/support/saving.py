"""Small datasets from columns, for tests that need no particular layout."""

import numpy as np

from objds import DataConfig, DataSaver


def attributes_of(columns):
    """An array gives rows of one shape, a list of arrays sequences, and a list of texts text."""
    return [
        (name, values.dtype.name, values.shape[1:])
        if isinstance(values, np.ndarray)
        else (name, "str", ())
        if isinstance(values[0], str)
        else (name, np.asarray(values[0]).dtype.name, (None,))
        for name, values in columns.items()
    ]


def save_columns(location, columns, name="d", logs=None, attributes=None, **options):
    """`logs` has the number of rows of each."""
    config = DataConfig(
        **location, dataset_name=name, attributes=attributes or attributes_of(columns), **options
    )
    with DataSaver(config) as saver:
        if logs is None:
            saver(columns)
        for number, stop in enumerate(np.cumsum(logs or [], dtype=int)):
            rows = slice(stop - logs[number], stop)
            saver.append_log(str(number), {name: values[rows] for name, values in columns.items()})
    return config.replace(attributes=None)


def one_epoch(source, *arguments, **options):
    """The batches of a stream's first epoch, without their padding."""
    with source.batches(*arguments, mode="epochs", **options) as stream:
        return epoch_of(stream)


def epoch_of(stream):
    batches = [next(stream) for _ in range(stream.steps_per_epoch)]
    return [{name: column[: mask.sum()] for name, column in batch.items()} for batch, mask in batches]
