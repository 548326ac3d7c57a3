"""objds for PyTorch."""

from objds.torch.checkpoints.api import Checkpoints
from objds.torch.dataset import Dataset
from objds.torch.loader import DataLoader
from objds.torch.mix import Mix
from objds.torch.packed import Packed
from objds.torch.padding import pad_collate
from objds.torch.sampler import BatchSampler
from objds.torch.windows import Windows

__all__ = ["BatchSampler", "Checkpoints", "DataLoader", "Dataset", "Mix", "Packed", "Windows", "pad_collate"]
