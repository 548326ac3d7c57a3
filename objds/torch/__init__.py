"""objds for PyTorch."""

from objds.torch.checkpoints.api import Checkpoints
from objds.torch.loader import DataLoader
from objds.torch.padding import pad_collate
from objds.torch.sampler import BatchSampler
from objds.torch.sources import Crops, Dataset, Mix, Packed, Windows

__all__ = [
    "BatchSampler",
    "Checkpoints",
    "Crops",
    "DataLoader",
    "Dataset",
    "Mix",
    "Packed",
    "Windows",
    "pad_collate",
]
