"""Every error that objds raises.

Each takes one message, because PyTorch rebuilds a worker's error from its type and its text.
"""

import importlib
from types import ModuleType


class ObjdsError(Exception):
    """Base of all objds errors."""


class ConfigError(ObjdsError, ValueError):
    """A setting or an argument can't be used."""


class SchemaError(ObjdsError, ValueError):
    """Attributes are invalid, or differ from the stored ones."""


class DataError(ObjdsError, ValueError):
    """Values or input files were refused; nothing of them was kept."""


class FormatError(ObjdsError, ValueError):
    """Stored data needs a newer objds."""


class RowIndexError(ObjdsError, IndexError):
    """An index is out of range, or is no index."""


class UnknownNameError(ObjdsError, KeyError):
    """No column, file, log or anchor set has this name."""

    def __str__(self) -> str:
        # KeyError would print the message's repr.
        return str(self.args[0]) if self.args else ""


class StoreError(ObjdsError, OSError):
    """A store refused a request, or can't be used as configured."""


class NotFoundError(StoreError, FileNotFoundError):
    """No such bucket, dataset, version or object."""


class AccessError(StoreError, PermissionError):
    """The keys are wrong, or lack the rights."""


class UnavailableError(StoreError, TimeoutError, ConnectionError):
    """Nothing answered properly within `timeout`."""


class IntegrityError(ObjdsError, OSError):
    """Stored bytes are missing, damaged or malformed."""


class CacheError(ObjdsError, OSError):
    """The local cache is full or can't be used."""


class ConflictError(ObjdsError, RuntimeError):
    """A write can't be published on top of what others did meanwhile."""


class IngestError(ObjdsError, RuntimeError):
    """The function given to `ingest` failed on an input, or its worker died."""


class TransformError(ObjdsError, RuntimeError):
    """A function of the user's raised StopIteration, which would have ended a loop without a word."""


class ClosedError(ObjdsError, ValueError):
    """The saver, reader or log was used after it ended."""


class MissingExtraError(ObjdsError, ImportError):
    """An optional package is not installed."""


class ObjdsWarning(UserWarning):
    """Category of all objds warnings."""


def stopped_early(what: str) -> TransformError:
    return TransformError(
        f"{what} raised StopIteration, perhaps from next() on an iterator that has run out."
    )


def install_line(extra: str) -> str:
    return f'pip install "objds[{extra}]"'  # Double quotes work in Windows' shells too.


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional package, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the package {module.partition('.')[0]}: {install_line(extra)}"
        ) from error
