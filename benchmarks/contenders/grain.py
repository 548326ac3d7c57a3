"""Grain: its packers, over documents that are in memory already."""

import grain
import numpy as np

from benchmarks.documents import BATCH, EOS, LENGTH


def packs(documents, method):
    """Its best fit can't cut a document, so long ones are cut beforehand, outside the time."""
    documents = [np.append(one, EOS).astype(one.dtype) for one in documents]
    if method == "best_fit":
        documents = [one[at : at + LENGTH] for one in documents for at in range(0, len(one), LENGTH)]
    rows = grain.MapDataset.source([{"input_ids": one} for one in documents]).shuffle(seed=0)
    # Its advice for data in memory: threads would only contend for the GIL.
    rows = rows.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    lengths = {"input_ids": LENGTH}
    if method == "concat":
        return grain.experimental.ConcatThenSplitIterDataset(rows, length_struct=lengths).batch(BATCH)
    packed = grain.experimental.BestFitPackIterDataset(rows, length_struct=lengths, num_packing_bins=128)
    return packed.batch(BATCH)
