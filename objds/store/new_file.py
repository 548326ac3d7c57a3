"""A local file that appears whole or not at all."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from objds.errors import ConfigError, ObjdsError, StoreError


@contextmanager
def new_file(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Path]:
    """A path in a scratch folder beside `path`, which is moved there if the block succeeds."""
    target = Path(os.path.expanduser(path))
    if re.match(r"\w{2,}:[/\\]", os.fspath(path)):  # `Path` takes a slash out of a URL.
        raise ConfigError("This is written to a local file. To copy a dataset to a bucket, use `objds cp`.")
    if os.path.lexists(target) and not overwrite:
        raise ConfigError(f"{target} exists already. Pass --overwrite to replace it.")
    try:
        with tempfile.TemporaryDirectory(prefix=".objds-", dir=target.parent) as folder:
            temporary = Path(folder, f"export{target.suffix}")
            yield temporary
            with open(temporary, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(temporary, target)
    except OSError as error:
        if isinstance(error, ObjdsError):
            raise
        raise StoreError(
            f"Can't write {target}: {error.strerror or error}. Check its folder and disk."
        ) from error
