"""What a user declares, and where that dataset lives."""

from objds.config.data import DataConfig
from objds.config.storage import StorageConfig

__all__ = ["DataConfig", "StorageConfig"]
