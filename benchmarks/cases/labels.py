"""Names that several cases, and the chart, give to what they measure."""

from benchmarks.contenders import CONTENDERS

LOADERS = {"objds": "objds", "stock": "objds under torch's loader"}
NUMPY = "NumPy take from memory"


def label_of(contender: str) -> str:
    return CONTENDERS[contender].label
