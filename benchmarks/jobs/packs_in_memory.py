"""Packs from documents in memory: by a peer, and by NumPy alone from rows that are packed already."""

import numpy as np

from benchmarks.contenders import module_of
from benchmarks.documents import BATCH, EOS, LENGTH, documents, timed_epochs


def peer(setting, count, method):
    packs = module_of(setting.contender).packs(documents(count), method)
    yield from timed_epochs(lambda: packs, count, setting.seconds / 3)


def ready_packed(setting, count):
    tokens = np.concatenate([np.append(one, EOS).astype(one.dtype) for one in documents(count)])
    rows = np.pad(tokens, (0, -len(tokens) % LENGTH)).reshape(-1, LENGTH)
    random, counting = np.random.default_rng(0), np.arange(BATCH * LENGTH)

    def epoch():
        order = random.permutation(len(rows))
        for at in range(0, len(order), BATCH):
            stored = rows.take(order[at : at + BATCH], 0)
            is_first = np.ones(stored.shape, bool)
            np.equal(stored[:, :-1], EOS, out=is_first[:, 1:])
            firsts = np.flatnonzero(is_first)
            positions = counting[: stored.size] - firsts.repeat(np.diff(firsts, append=stored.size))
            input_ids = stored.astype(np.int64)
            labels = np.positive(input_ids)  # The same quick copy as ours.
            labels.ravel()[firsts] = -100
            yield {"input_ids": input_ids, "labels": labels, "position_ids": positions.reshape(stored.shape)}

    yield from timed_epochs(epoch, count, setting.seconds)
