"""Writes Megatron's token files, as its `IndexedDatasetBuilder` does."""

import struct

import numpy as np

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def write_corpus(prefix, documents, dtype="uint16", modes=None):
    """Each document is a list of sequences. Returns the index's path."""
    sequences = [np.asarray(one, dtype) for document in documents for one in document]
    lengths = np.array([len(one) for one in sequences], "<i4")
    starts = (lengths.cumsum(dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    borders = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(borders))
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_suffix(".bin").write_bytes(b"".join(sequences))
    index = prefix.with_suffix(".idx")
    index.write_bytes(b"".join([header, lengths, starts, borders, np.array(modes or [], "i1")]))
    return index
