"""One profile of `~/.aws/config` and `~/.aws/credentials`, which botocore reads."""

import os
from contextlib import suppress
from typing import Any

from objds.errors import ConfigError


class Profile:
    """A profile's name and files, as the environment gave them when this was built."""

    def __init__(self, name: str | None) -> None:
        self.name = name or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")
        self.credentials_file = _path("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
        self.config_file = _path("AWS_CONFIG_FILE", "~/.aws/config")

    def full_config(self) -> dict[str, Any]:
        """Both files now, in the shape of a botocore session's `full_config`."""
        config, credentials = _sections(self.config_file), _sections(self.credentials_file)
        found: dict[str, Any] = {"profiles": {}}
        if config:
            from botocore.configloader import build_profile_map

            found = build_profile_map(config)
        profiles = found["profiles"]
        for name, values in credentials.items():
            profiles[name] = profiles.get(name, {}) | values
        return found

    def values(self, full_config: dict[str, Any]) -> dict[str, Any]:
        """A profile that was asked for by name must exist."""
        if self.name and self.name not in full_config["profiles"]:
            raise ConfigError(
                f"The AWS profile {self.name!r} is in neither {self.credentials_file} nor {self.config_file}. "
                "Check profile= and AWS_PROFILE."
            )
        return dict(full_config["profiles"].get(self.name or "default", {}))

    def settings(self) -> dict[str, Any]:
        """Its values, with the `[services]` section that it names. A broken profile is reported with its keys."""
        with suppress(ConfigError):
            full_config = self.full_config()
            values = self.values(full_config)
            return values | {"[services]": full_config.get("services", {}).get(values.get("services"))}
        return {}

    def endpoint(self) -> str | None:
        """The S3 endpoint that the AWS command would take from the environment or the profile."""
        environment = os.environ.get
        if environment("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "").lower() == "true":
            return None
        if url := environment("AWS_ENDPOINT_URL_S3") or environment("AWS_ENDPOINT_URL"):
            return url
        values = self.settings()
        if values.get("ignore_configured_endpoint_urls", "").lower() == "true":
            return None
        if "services" in values and not values["[services]"]:
            raise ConfigError(
                f"The AWS profile {self.name or 'default'!r} names the section [services {values['services']}], "
                f"which {self.config_file} lacks. Add it, or give an endpoint."
            )
        return nested(values.get("[services]") or {}, "s3", "endpoint_url") or values.get("endpoint_url")


def nested(values: dict[str, Any], outer: str, inner: str) -> str | None:
    group = values.get(outer)
    return group.get(inner) if isinstance(group, dict) else None


def _path(variable: str, default: str) -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get(variable) or default))


def _sections(path: str) -> dict[str, dict[str, Any]]:
    if not os.path.isfile(path):
        return {}
    from botocore.configloader import raw_config_parse  # botocore is slow to import
    from botocore.exceptions import ConfigParseError

    try:
        sections: dict[str, dict[str, Any]] = raw_config_parse(path)
    except ConfigParseError:
        # Its cause quotes the line, which may hold a key.
        raise ConfigError(
            f"{path} is not a valid AWS profile file. It must be text without a byte order mark: "
            "[profile] headings, each once, and 'name = value' lines."
        ) from None
    return sections
