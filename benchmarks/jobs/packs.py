"""Packs of stored documents."""

import objds
import objds.torch
from benchmarks.contenders.ours import config_for
from benchmarks.documents import BATCH, EOS, LENGTH, documents, timed_epochs


def write(setting, bucket, count):
    with objds.DataSaver(config_for(setting, bucket, attributes=[("input_ids", "uint16", (None,))])) as saver:
        saver({"input_ids": documents(count)})
    yield {}


def warm(setting, bucket, count, method):
    dataset = objds.torch.Dataset(config_for(setting, bucket), as_dict=True)
    dataset.prefetch()
    loader = objds.torch.DataLoader(
        objds.torch.Packed(dataset, "input_ids", LENGTH, method, EOS), BATCH, shuffle=True
    )
    yield from timed_epochs(lambda: loader, count, setting.seconds)
