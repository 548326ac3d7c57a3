"""objds for PyTorch."""

from objds.torch.dataset import Dataset
from objds.torch.loader import DataLoader
from objds.torch.padding import pad_collate
from objds.torch.sampler import BatchSampler

__all__ = ["BatchSampler", "DataLoader", "Dataset", "pad_collate"]
