"""Where objects live. The stores on servers are found through `objds.store.registry`."""

from objds.store.base import DEFAULT_TIMEOUT, Bytes, ObjectInfo, Range, Store
from objds.store.folder import FolderStore
from objds.store.keys import MissingObject

__all__ = ["DEFAULT_TIMEOUT", "Bytes", "FolderStore", "MissingObject", "ObjectInfo", "Range", "Store"]
