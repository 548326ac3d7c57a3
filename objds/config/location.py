"""From an endpoint or a URL, as users write them, to a server or a folder."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from objds.errors import ConfigError
from objds.store.bucket import Kind
from objds.store.keys import check_key
from objds.store.registry import SCHEMES, kind_of

_FOLDER = re.compile(r"[/\\~]|\.\.?([/\\]|$)|[A-Za-z]:[/\\]")
_HOST = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*)(?::([0-9]{1,5}))?")
_AWS_HOST = re.compile(r"(.+\.)?amazonaws\.com(\.cn)?(:[0-9]+)?")
# Path("s3://b/d") keeps only one of the two slashes. A single letter is a drive.
_COLLAPSED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+):[/\\](?![/\\])(.*)", re.DOTALL)
_URL_AS_FOLDER = re.compile(r"(?:^|[/\\])\s*(?:s3[an]?|gs|gcs|az|abfss?|https?):(?=[/\\])", re.IGNORECASE)
_SERVER_AS_FOLDER = re.compile(r"s3:\w[^/]*|[\w.-]+:[0-9]{2,5}(?=/)|[\w.-]+\.amazonaws\.com(?=/)")
_ACCOUNT_PATH = re.compile(r"/[a-z0-9]{3,24}\Z")
_WEB_SERVER = re.compile(r"https?://(?:\[[0-9a-f:.]+\]|[a-z0-9_][a-z0-9_.-]*)(?::[0-9]{1,5})?")
_DIGEST = re.compile(r"@[0-9a-f]{16}\Z")


class Server(NamedTuple):
    host: str
    secure: bool

    @property
    def is_aws(self) -> bool:
        return bool(_AWS_HOST.fullmatch(self.host.lower()))


def parse_endpoint(endpoint: object, secure: bool | None, kind: Kind) -> Server | Path:
    if isinstance(endpoint, os.PathLike):
        endpoint = url_text("endpoint", endpoint)
        if "://" not in endpoint:
            return absolute(endpoint)
    if not isinstance(endpoint, str) or not endpoint.strip():
        raise ConfigError(f"endpoint is 'host:port', a URL or a folder, not {endpoint!r}.")
    if endpoint.startswith("file://"):
        return _folder_of(endpoint)
    if _FOLDER.match(endpoint):
        return absolute(endpoint)
    if "@" in endpoint:
        # Not shown: what stands before the @ is a secret.
        raise ConfigError(
            "endpoint can't hold a user or a password. Pass access_key= and secret_key= instead."
        )
    scheme, _, rest = endpoint.strip().rpartition("://")
    scheme = scheme.lower()
    if is_bucket(f"{scheme}://"):
        raise ConfigError(f"{endpoint!r} names a bucket, not a server. Use DataConfig.from_url, or bucket=.")
    rest = rest.rstrip("/")
    match = _HOST.fullmatch(_ACCOUNT_PATH.sub("", rest) if kind.account_in_path else rest)
    if scheme not in ("", "http", "https") or not match or int(match[2] or 1) not in range(1, 2**16):
        raise ConfigError(
            f"endpoint {endpoint.partition('?')[0]!r} is not 'host:port' or 'http(s)://host[:port]'. Give a "
            "bucket as bucket=, and start a folder with '/', './' or '~'."
        )
    if scheme:
        secure = scheme == "https"
    return Server(rest, match[2] in (None, "443") if secure is None else secure)


def _folder_of(url: str) -> Path:
    match = re.fullmatch(r"file://(?:localhost)?(/.*)", url, re.DOTALL)
    if not match:
        raise ConfigError(
            "A file:// URL takes an absolute path, as in file:///data. Or give just the folder."
        )
    path = unquote(match[1])
    return absolute(
        re.sub(r"^/(?=[A-Za-z]:)", "", path) if os.name == "nt" else path
    )  # as in file:///C:/data


def path_text(name: str, given: object) -> str:
    """A path argument as text: the name of a local file or folder."""
    return _require_no_url(_text(name, given))


def url_text(name: str, given: object) -> str:
    """A location as its user wrote it, before `Path` took a slash out of it."""
    text = _text(name, given)
    if not (collapsed := _COLLAPSED_URL.fullmatch(text)):
        return text
    scheme, rest = collapsed[1], collapsed[2].replace(os.sep, "/")
    return f"{scheme}://{'/' * (scheme == 'file' and not rest.startswith('localhost/'))}{rest}"


def could_be_remote(url: str | os.PathLike[str]) -> bool:
    """Whether this is text such as `bucket/name`, which nothing marks as a folder or as a URL."""
    return isinstance(url, str) and not _FOLDER.match(url) and "://" not in url_text("A location", url)


def _require_no_url(path: str) -> str:
    found = _URL_AS_FOLDER.search(path)
    if found and not os.path.isdir(os.path.expanduser(path[: found.end()])):
        # Only the scheme is shown: the rest may hold keys.
        scheme = found[0].lstrip("/\\")
        raise ConfigError(
            f"A local path would lead through a folder named {scheme!r}, so it was a URL. Give a URL by itself, "
            "as text, and only where one is taken."
        )
    return path


def _text(name: str, given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigError(f"{name} is a Path, or text that is not empty and holds no NUL, not {given!r:.80}.")
    return text


def absolute(folder: str) -> Path:
    """Absolute now, so that a later change of directory moves nothing."""
    if "\0" in folder:
        raise ConfigError(f"The folder {folder!r} holds a NUL.")
    return Path(os.path.abspath(os.path.expanduser(_require_no_url(folder))))


def check_prefix(prefix: object) -> str:
    if not isinstance(prefix, str):
        raise ConfigError(f"prefix is text, not {prefix!r}.")
    if "://" in prefix:
        raise ConfigError("prefix is a path inside the bucket, not a URL. For a URL use from_url.")
    parts = [part for part in prefix.split("/") if part]
    if any(part in (".", "..") or "\\" in part or not part.isprintable() for part in parts):
        raise ConfigError(f"prefix {prefix!r} can't hold '.', '..', a backslash or a control character.")
    return "/".join(parts)


def is_bucket(location: str) -> bool:
    return kind_of(location) is not None


def is_web(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def split_web_url(url: str) -> tuple[str, str]:
    """The server, and the decoded path on it."""
    scheme, _, rest = url.partition("://")
    host, _, path = rest.partition("/")
    if not _WEB_SERVER.fullmatch(server := f"{scheme}://{host}".lower()) or "?" in path or "#" in path:
        # Not shown, as it may hold a password or a token.
        raise ConfigError(
            "A web address is http(s)://host[:port]/path, without a user, a password or a query: it is stored "
            "with the dataset."
        )
    key = unquote(path).strip("/")
    return server, check_key(key) if key else ""


def kind_in(url: str | os.PathLike[str]) -> Kind | None:
    """The kind of store that a URL's scheme names, or None for a folder."""
    return kind_of(url_text("A location", url))


def split_url(url: str | os.PathLike[str]) -> tuple[str | None, str]:
    """(bucket, path in it) for a bucket's URL, else (None, absolute folder)."""
    text = url_text("A location", url)
    if is_bucket(text):
        bucket, _, path = text.partition("://")[2].partition("/")
        # A secret key may hold a slash, a bucket a tenant, and a dataset's name a digest.
        if "@" in bucket or (":" in bucket and "@" in _DIGEST.sub("", path.rstrip("/"))):
            raise ConfigError(
                "A URL can't hold keys or an account. Pass access_key= and secret_key= instead."
            )
        return bucket, path.strip("/")
    if text.startswith("file://"):
        return None, str(_folder_of(text))
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+]+)://", text):
        raise ConfigError(
            f"A location is a folder, or bucket/prefix/name after one of {SCHEMES}, not a {scheme[1]}:// URL. "
            "Give the server as the endpoint."
        )
    if (server := _SERVER_AS_FOLDER.match(text)) and not os.path.isdir(server[0]):
        raise ConfigError(
            f"{server[0]!r} would be a new local folder. Write a bucket as s3://bucket/prefix/name, with its "
            "server as the endpoint, or start a folder with './'."
        )
    return None, str(absolute(text))
