"""Finds the masks among image files, by their names."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from objds.errors import DataError
from objds.importers.files.places import SourceFile, read_whole
from objds.importers.options import flags
from objds.importers.surveying.survey import Survey, reading
from objds.names import composed
from objds.schema import DataAttribute

PNG_HEADER_BYTES = 26
"""Up to its colour type."""
_GREY_OR_PALETTE = (b"\0", b"\3")
_MASK_WORDS = ("seg", "mask", "segmentation")
"""As in `0001.seg.png`."""
_MASK_FOLDERS = ("masks", "annotations", "segmentationclass")
_IMAGE_FOLDERS = ("images", "jpegimages")


@dataclass
class Pairs:
    attribute: DataAttribute
    images: dict[SourceFile, SourceFile]
    """Each by its name without the folder `images`, which is no class."""
    masks: dict[str, SourceFile]

    def masks_of(self, images: Sequence[SourceFile]) -> list[SourceFile]:
        if lone := [file.name for file in images if _key(file) not in self.masks]:
            raise DataError(
                f"{len(lone):,} images have no mask. Add those, or leave the images out with {flags('--skip', lone, 5)}"
            )
        return [self.masks[_key(file)] for file in images]


def paired_masks(files: Sequence[SourceFile], survey: Survey) -> Pairs | None:
    """Pair images with their masks. None if no file is named as the mask of another."""
    stored = survey.stored.types
    if survey.options.raw or (stored and "mask" not in stored):
        return None
    masks, images = dict[str, SourceFile](), list[SourceFile]()
    for file in files:
        if not _is_mask(file):
            images.append(file)
        elif masks.setdefault(_key(file), file) is not file:
            both = [masks[_key(file)].name, file.name]
            raise DataError(
                f"{both[0]} and {both[1]} are masks of one image. Leave one kind out with --skip."
            )
    keys = set(map(_key, images))
    if (first := next((file for key, file in masks.items() if key in keys), None)) is None:
        return None
    survey.skipped += [str(file.path) for key, file in masks.items() if key not in keys]
    with reading(first.path):
        kind = type_of_mask("mask", read_whole([first.path])[0], first.name, survey)
    renamed = {file._replace(name="/".join(_parts(file, _IMAGE_FOLDERS))): file for file in images}
    return Pairs(DataAttribute("mask", kind), renamed, masks)


def type_of_mask(name: str, file: bytes, example: str, survey: Survey) -> str:
    """The type of files that are named like masks, going by the first of them."""
    if expected := survey.expected_type(name):
        return expected
    if file[PNG_HEADER_BYTES - 1 : PNG_HEADER_BYTES] not in _GREY_OR_PALETTE:
        survey.note(f"{example} is named like a mask, but holds colours, so {name!r} is an image.")
        return "image"
    survey.note(
        f"Files such as {example} are taken for masks, so {name!r} reads as class numbers. For colours, pass "
        + flags("--type", [f"{name}=image"])
    )
    return "mask"


def is_named_as_mask(name: str) -> bool:
    """Whether a file's name, or its extensions in a tar, mark it as a mask."""
    return f".{name.lower()}".endswith(tuple(f".{word}.png" for word in _MASK_WORDS))


def _is_mask(file: SourceFile) -> bool:
    *folders, name = file.name.lower().split("/")
    return is_named_as_mask(name) or (name.endswith(".png") and any(one in _MASK_FOLDERS for one in folders))


def _parts(file: SourceFile, without: Sequence[str]) -> list[str]:
    return [part for part in file.name.split("/") if part.lower() not in without]


def _key(file: SourceFile) -> str:
    """What an image's name and its mask's have in common."""
    key = posixpath.splitext("/".join(_parts(file, (*_MASK_FOLDERS, *_IMAGE_FOLDERS))))[0]
    stem, _, word = key.rpartition(".")
    return composed(stem if stem and word.lower() in _MASK_WORDS else key)
