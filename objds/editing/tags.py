"""Names for versions."""

from objds.config import DataConfig
from objds.config.data import require_config
from objds.config.options import seconds
from objds.errors import ConfigError, ConflictError
from objds.format import keys
from objds.format.commit import DATASET, GC, RUN, Change
from objds.format.edits import TAG_NAME
from objds.format.history import History
from objds.format.publish import publish, require_create_if_absent, require_writable
from objds.format.snapshot import checked_version, snapshot_of
from objds.store import DEFAULT_TIMEOUT
from objds.write.target import check_write_options


def tag(
    config: DataConfig,
    name: str,
    version: int | str | None = None,
    *,
    move: bool = False,
    delete: bool = False,
    single_writer: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> int:
    """Name a version, so that `version=name` opens it and `objds gc` keeps it.

    Args:
        config: The dataset.
        name: Up to 128 letters, digits and `_.+/-`, and not digits alone.
        version: A number or another tag; by default the latest write.
        move: Allow a tag that names another version to be moved.
        delete: Remove the tag instead.
        single_writer, timeout: As for `DataSaver`.

    Returns:
        The version that it names, or named.

    Example:
        >>> tag(config, "v1")
        >>> Reader(config, version="v1")
    """
    require_config(config)
    check_write_options(None, False, single_writer)
    if not isinstance(name, str) or not TAG_NAME.fullmatch(name) or name.isdigit():
        raise ConfigError(
            f"A tag is up to 128 letters, digits and _.+/-, starts with a letter, a digit or _, and is no number. "
            f"{name!r:.200} is not one."
        )
    if delete and (move or version is not None):
        raise ConfigError("A tag is deleted by its name alone, without a version and without moving it.")
    history, attempt = config.history(seconds("timeout", timeout)), keys.new_id()
    history.store.single_writer = single_writer
    if history.kind == RUN:
        raise ConfigError(
            f"{history.store.url()} holds checkpoints, which `keep` would free despite a tag. To keep one, copy "
            "the run with `objds cp`."
        )
    require_writable(history, kind := history.kind or DATASET)
    latest_write = max(commit.version for commit in history.commits if commit.change.writes)
    target = snapshot_of(history, name if delete else latest_write if version is None else version).version

    def propose(history: History) -> Change | None:
        named = history.tags.get(name)
        if attempt in history.attempts or named == (None if delete else target):
            return None
        if named not in (None, target) and not move:
            raise ConflictError(
                f"The tag {name!r} of {history.store.url()} names version {named}, not {target}. To move it, pass "
                "move=True or --move."
            )
        checked_version(history, target)  # `gc` may have retired it meanwhile.
        return Change(GC, kind, attempt, tags={name: None if delete else target})

    if propose(history) is not None:
        if not single_writer:
            require_create_if_absent(history.store)
        publish(history, propose)
    return target
