"""Where objects live. `objds.store.s3.store` is imported only when needed, because minio is slow to import."""

from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range, Store
from objds.store.folder import FolderStore
from objds.store.keys import MissingObject

__all__ = ["DEFAULT_TIMEOUT", "Bytes", "FolderStore", "MissingObject", "ObjectInfo", "Range", "Store"]
