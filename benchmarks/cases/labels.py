"""Names that several cases, and the chart, give to what they measure."""

from benchmarks.contenders import CONTENDERS

LOADERS = {"stock": "objds, stock loader", "objds": "objds, its own loader"}
NUMPY = "NumPy take from memory"
TENSORS = "TensorDataset in memory"


def label_of(contender: str) -> str:
    return CONTENDERS[contender].label
