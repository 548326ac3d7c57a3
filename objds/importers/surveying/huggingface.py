"""Hugging Face's features: what the columns of its Parquet and Arrow files stand for."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from objds.schema import NUMBER_TYPES

Features = dict[str, dict[str, Any]]
"""By attribute name. A list has the feature of its items."""

FILE_TYPES = {
    "Image": "image",
    "Audio": "audio",
    **dict.fromkeys(("Video", "Pdf", "Nifti", "Mesh", "BioSequence", "BioStructure", "File"), "bytes"),
}
"""The attribute's type, for each feature whose values are files. "File" is ours, for any other."""
_VALUE_TYPES = {"string": "str", "large_string": "str", **{name: name for name in NUMBER_TYPES}}
_CARD_NESTING = ("list", "large_list", "sequence", "struct", "dtype")
_MOST_FIELDS = 2**16


def features_of(metadata: object) -> Features:
    """The features in the text under an Arrow schema's key `huggingface`."""
    with suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return features_in(json.loads(metadata)["info"]["features"])  # type: ignore[arg-type]
    return {}


def features_in(tree: Any) -> Features:
    return dict(_leaves("", tree))


def card_features(fields: list[Any]) -> tuple[Features, dict[str, str]]:
    """The features in a card's YAML, and the attribute types of the columns that hold one number or text."""
    # YAML's aliases can make a short card describe any number of fields.
    features = dict(islice(_card_leaves("", fields), _MOST_FIELDS))
    dtypes = {str(one["name"]): one["dtype"] for one in fields if isinstance(one.get("dtype"), str)}
    types = {name: _VALUE_TYPES[dtype] for name, dtype in dtypes.items() if dtype in _VALUE_TYPES}
    return features, types


def class_names(features: Features) -> dict[str, list[str]]:
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if feature["_type"] == "ClassLabel" and isinstance(feature.get("names"), list) and feature["names"]
    }


def _card_leaves(name: str, node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """A node is a list of fields, a field, a feature's name, or a mapping of that name to its settings."""
    if isinstance(node, list) and node:
        for one in node:
            yield from _card_leaves(f"{name}/{one['name']}" if name else str(one["name"]), one)
    elif isinstance(node, dict) and (key := next((key for key in _CARD_NESTING if key in node), None)):
        yield from _card_leaves(name, node[key])
    else:
        kind, settings = next(iter(node.items())) if isinstance(node, dict) else (str(node), None)
        feature = {**(settings or {}), "_type": kind.title().replace("_", "")}
        if isinstance(names := feature.get("names"), dict):
            feature["names"] = [names[number] for number in sorted(names, key=int)]
        yield name, feature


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
