"""Hugging Face's features: what the columns of its Parquet and Arrow files stand for."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Features = dict[str, dict[str, Any]]
"""By attribute name. A list has the feature of its items."""


def features_of(metadata: object) -> Features:
    """From the text under a schema's key `huggingface`."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return dict(_leaves("", json.loads(metadata)["info"]["features"]))  # type: ignore[arg-type]
    return {}


def class_names(features: Features) -> dict[str, list[str]]:
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if feature["_type"] == "ClassLabel" and isinstance(feature.get("names"), list) and feature["names"]
    }


def _leaves(name: str, feature: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(feature, list):
        yield from _leaves(name, feature[0])
    elif not isinstance(feature.get("_type"), str):
        for key, inner in feature.items():
            yield from _leaves(f"{name}/{key}" if name else key, inner)
    elif "feature" in feature:
        yield from _leaves(name, feature["feature"])
    else:
        yield name, feature
