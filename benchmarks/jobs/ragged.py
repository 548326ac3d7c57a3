"""Token rows of varying length, from objds and from a list in memory. Each starts with its row number."""

import time

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import objds.torch
from benchmarks.contenders.ours import cached, config_for
from benchmarks.workloads import WrongRows

BATCH = 64
SHORTEST, LONGEST = 16, 1024


def _sequences(rows):
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST + 1, rows)
    sequences = [random.integers(50_000, size=length, dtype="int32") for length in lengths]
    for number, sequence in enumerate(sequences):
        sequence[0] = number
    return sequences


def write(setting, bucket, rows):
    with objds.DataSaver(config_for(setting, bucket, attributes=[("tokens", "int32", (None,))])) as saver:
        saver({"tokens": _sequences(rows)})
    yield {}


def _pad(rows):
    return pad_sequence(rows, batch_first=True), torch.tensor([row.shape[0] for row in rows])


def in_memory(setting, rows, padded):
    sequences = _sequences(rows)
    tensors = [torch.from_numpy(sequence) for sequence in sequences]
    loader = DataLoader(tensors, BATCH, shuffle=True, collate_fn=_pad if padded else list)
    yield from _epochs(loader, loader, sequences, padded)


def stored(setting, bucket, rows, padded):
    collate = objds.torch.pad_collate if padded else None
    loader = DataLoader(cached(setting, bucket), BATCH, shuffle=True, collate_fn=collate)
    yield from _epochs(loader, (batch[0] for batch in loader), _sequences(rows), padded)


def _epochs(loader, batches_to_check, sequences, padded):
    numbers = []
    for batch in batches_to_check:
        rows = [row[:length] for row, length in zip(*batch, strict=True)] if padded else batch
        for row in map(torch.Tensor.numpy, rows):
            numbers.append(row[0])
            if not np.array_equal(row, sequences[row[0]]):
                raise WrongRows(f"Row {row[0]} is not what was stored.")
    if sorted(numbers) != list(range(len(sequences))):
        raise WrongRows("An epoch did not hold each row once.")
    while True:
        start = time.perf_counter()
        for _ in loader:
            pass
        seconds = time.perf_counter() - start
        yield {"value": len(sequences) / seconds, "seconds": seconds}
