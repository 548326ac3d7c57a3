"""A copy of a dataset's commits beside its kept shards, so that it opens with no server."""

import os
from contextlib import suppress

from objds.cache.folder import CacheFolder
from objds.errors import IntegrityError, NotFoundError
from objds.format.digest import digest_of
from objds.format.history import History, pack_commits
from objds.format.keys import new_id
from objds.store import Store

OFFLINE = "offline"


def remember(folder: CacheFolder, history: History) -> None:
    path, pack = _path(folder, history.store), pack_commits(history.commits)
    with folder.clear_errors():
        with suppress(FileNotFoundError), open(path, "rb") as file:
            if file.read() == pack:
                return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        temporary = f"{path}.{new_id()}"
        try:
            with open(temporary, "wb") as file:
                file.write(pack)
            os.replace(temporary, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)


def recall(folder: CacheFolder, store: Store) -> History:
    history, path = History(store), _path(folder, store)
    try:
        with open(path, "rb") as file:
            history.add_pack(file.read())
    except FileNotFoundError:
        pass
    except OSError as error:
        raise IntegrityError(
            f"The cached commits in {path} can't be used; run `objds pull` again. {error}"
        ) from error
    if history.described_by is None:
        raise NotFoundError(
            f"{store.url()} is not in the cache at {folder.root}, so it can't be opened offline. Run `objds pull`, "
            "or prefetch() with clear=False, while the store can be reached."
        )
    return history


def _path(folder: CacheFolder, store: Store) -> str:
    return folder.at(OFFLINE, f"{digest_of([os.fsencode(store.identity)])}.jsonl")
