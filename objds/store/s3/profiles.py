"""The AWS profile files, `~/.aws/credentials` and `~/.aws/config`."""

import configparser
import os

from objds.errors import ConfigError


class Profile:
    """A profile's name and files, as the environment gave them when this was built."""

    def __init__(self, name: str | None) -> None:
        self.name = name or os.environ.get("AWS_PROFILE")
        self._credentials = _path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        self._config = _path("AWS_CONFIG_FILE", "~/.aws/config")

    def read(self) -> dict[str, str]:
        """Its settings now. A profile that was asked for by name must exist."""
        name = self.name or "default"
        config, credentials = _parse(self._config), _parse(self._credentials)
        sections = [(config, name), (config, f"profile {name}"), (credentials, name)]
        found = [parser[section] for parser, section in sections if parser.has_section(section)]
        if self.name and not found:
            raise ConfigError(
                f"The AWS profile {name!r} is in neither {self._credentials} nor {self._config}. "
                "Check profile= and AWS_PROFILE."
            )
        return {key: value for section in found for key, value in section.items()}


def _path(variable: str, default: str) -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))


def _parse(path: str) -> configparser.RawConfigParser:
    parser = configparser.RawConfigParser(inline_comment_prefixes=("#", ";"))
    try:
        parser.read(path, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        # The parser's own message quotes the line, which may hold a key.
        raise ConfigError(
            f"{path} is not a valid AWS profile file ({type(error).__name__}). It must be UTF-8 text: "
            "[profile] headings, each once, and 'name = value' lines."
        ) from None
    return parser
