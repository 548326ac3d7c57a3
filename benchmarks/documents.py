"""Documents of long-tailed lengths, and timed epochs of their packs. Imported by both environments."""

import time

import numpy as np

from benchmarks.workloads import WrongRows

LENGTH, BATCH, EOS, VOCABULARY = 2048, 16, 1, 50_000
MAX_TOKENS = 16384


def documents(count):
    """A median of 400 tokens and a mean of 730; 7% are longer than a pack."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(np.log(400), 1.1, count), 1, MAX_TOKENS).astype(np.int64)
    return np.split(random.integers(EOS + 1, VOCABULARY, lengths.sum(), "uint16"), lengths.cumsum()[:-1])


def timed_epochs(epoch, count, seconds):
    """Tokens a second. The first epoch is checked to hold each stored token once; later ones may be cut short."""
    wanted = np.bincount(np.concatenate(documents(count)), minlength=VOCABULARY)
    tokens = np.concatenate([np.asarray(batch["input_ids"], "uint16").ravel() for batch in epoch()])
    if not np.array_equal(np.bincount(tokens, minlength=VOCABULARY)[EOS + 1 :], wanted[EOS + 1 :]):
        raise WrongRows("An epoch did not hold each token once.")
    real, places = int(wanted.sum()), len(tokens)
    del tokens
    while True:
        start, done = time.perf_counter(), 0
        for batch in epoch():
            rows, width = batch["input_ids"].shape
            done += rows * width
            if (spent := time.perf_counter() - start) > seconds:
                break
        yield {"value": done * real / places / spent, "seconds": spent}
