"""The columns that a mix's sources must agree on, and the padding that can make them agree."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from objds.errors import ConfigError, SchemaError
from objds.loading.source import Source
from objds.schema import DataAttribute


def common_attributes(sources: Mapping[str, Source], pad: bool) -> tuple[list[DataAttribute], list[str]]:
    """The attributes of the mix, and the names of those that are padded.

    A source that changes its rows may have others. What it makes of them is checked as they are read.
    """
    plain = {name: one for name, one in sources.items() if not one.changes_rows}
    first_name, first = next(iter((plain or sources).items()))
    absorbed = _absorbed_masks(sources) if pad else set()
    common, padded = {one.name: one for one in first.output_attributes if one.name not in absorbed}, set()
    for name, source in sources.items():
        own = {one.name: one for one in source.output_attributes if one.name not in absorbed}
        differing = [one for one in common | own if common.get(one) != own.get(one)]
        fitted = [one for one in differing if _can_pad(common.get(one), own.get(one))]
        if pad:
            padded.update(fitted)
            for one in fitted:
                pairs = zip(own[one].shape, common[one].shape, strict=True)
                common[one] = replace(own[one], shape=tuple(max(a or 0, b or 0) for a, b in pairs))
            differing, fitted = [one for one in differing if one not in fitted], []
        if name not in plain:
            if not source.as_dict and len(own) < len(source.output_attributes):
                raise ConfigError(
                    f"pad=True must find the masks in the rows of the transform of {name!r}. Open its dataset with "
                    "as_dict=True."
                )
            # A function of a row may pass its values on in the order that they have.
            if not (source.as_dict or differing or list(own) == list(common)):
                raise SchemaError(
                    f"The sources {first_name!r} and {name!r} have their attributes in different orders, "
                    f"{list(common)} and {list(own)}. Give both the same."
                )
        elif differing:
            ours, theirs = (one.get(differing[0], "no such attribute") for one in (common, own))
            advice = "Pass pad=True" if fitted == differing else "Give both the same form"
            raise SchemaError(
                f"The sources {first_name!r} and {name!r} differ in {differing}: the one has {ours}, and the other "
                f"{theirs}. {advice}, or choose the attributes that they share with columns=."
            )
        elif source.as_dict != first.as_dict:
            raise ConfigError(
                f"Of {first_name!r} and {name!r}, only one gives dicts. Open both with as_dict=True."
            )
    return list(common.values()), [name for name in common if name in padded]


def mask_name(name: str) -> str:
    return f"{name}_mask"


def _absorbed_masks(sources: Mapping[str, Source]) -> set[str]:
    """The masks that windows or an inner mix give for attributes that are padded. They become part of the mix's."""
    shapes: dict[str, set[tuple[int | None, ...]]] = {}
    fits: dict[str, bool] = {}
    for source in sources.values():
        own = {one.name: one for one in source.output_attributes}
        for name, one in own.items():
            shapes.setdefault(name, set()).add(one.shape)
            if (mask := own.get(mask_name(name))) is not None:
                is_mask = mask.type == "bool" and mask.shape == one.shape[: len(mask.shape)]
                fits[name] = fits.get(name, True) and is_mask
    return {mask_name(name) for name, is_mask in fits.items() if is_mask and len(shapes[name]) > 1}


def _can_pad(one: DataAttribute | None, other: DataAttribute | None) -> bool:
    if one is None or other is None or one.varies or other.varies:
        return False
    return (one.type, one.itemsize, len(one.shape)) == (other.type, other.itemsize, len(other.shape))


def padded_to(
    values: np.ndarray, shape: tuple[int, ...], own_mask: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The values, zero-padded at the end of each dimension to `shape`, and a mask that is true for the real ones.

    `own_mask` goes by the first dimensions of the values, and is false for those that are padding already.
    """
    padded, mask, real = np.zeros(shape, values.dtype), np.zeros(shape, bool), tuple(map(slice, values.shape))
    padded[real] = values
    mask[real] = True if own_mask is None else own_mask[(..., *[None] * (values.ndim - own_mask.ndim))]
    return padded, mask
