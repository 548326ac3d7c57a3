"""The names of a dataset's folder and of the objects in it."""

import json
import re
import secrets
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote

COMMITS, SHARDS, FILES, CHECKPOINTS = "commits", "shards", "files", "checkpoints"
COMMITS_PER_CHECKPOINT = 100

ID = re.compile(r"[0-9a-f]{32}")
NAME_WITH_DIGEST = re.compile(r"(.+)@([0-9a-f]{16})")
COMMIT_KEY = re.compile(r"commits/([0-9]{10})\.json")
CHECKPOINT_KEY = re.compile(r"checkpoints/([0-9]{8}00)\.jsonl")
SHARD_KEY = re.compile(r"shards/([0-9a-f]{32})-[0-9]{1,18}\.(?:h5|link)")
FILE_KEY = re.compile(r"files/([0-9a-f]{32})-[0-9]{1,18}")


def new_id() -> str:
    return secrets.token_hex(16)


def random_number() -> int:
    """A random number for an object's key, where several processes upload for one attempt."""
    return secrets.randbelow(10**18)


def commit_key(version: int) -> str:
    return f"{COMMITS}/{version:010}.json"


def checkpoint_key(last_version: int) -> str:
    return f"{CHECKPOINTS}/{last_version:010}.jsonl"


def shard_key(attempt: str, number: int) -> str:
    return f"{SHARDS}/{attempt}-{number}.h5"


def link_key(attempt: str, number: int) -> str:
    return f"{SHARDS}/{attempt}-{number}.link"


def file_key(attempt: str, number: int) -> str:
    return f"{FILES}/{attempt}-{number}"


def attempt_of(key: str) -> str:
    """The attempt that uploaded a shard or a file."""
    return key.partition("/")[2].partition("-")[0]


def encode_name(name: str) -> str:
    """A user's name as one part of a key or path."""
    encoded = quote(name, safe="").replace("~", "%7E")
    # A dot at either end would hide the folder, mean its parent, or be dropped by Windows.
    return re.sub(r"^\.|\.$", "%2E", encoded)


def identity_in(folder: str, additional: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and `additional` that open a folder. A copy's commits still hold those of its original."""
    match = NAME_WITH_DIGEST.fullmatch(folder)
    return (unquote(match[1]), additional) if match else (unquote(folder), {})


def additional_digest(additional: dict[str, Any]) -> str:
    """The digest of `additional` in a folder's name. It is empty if there is no `additional`."""
    compact = json.dumps(additional, sort_keys=True, separators=(",", ":"))
    return sha256(compact.encode()).hexdigest()[:16] if additional else ""
