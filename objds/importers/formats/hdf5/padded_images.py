"""Image files that are stored as rows of bytes, padded to the longest in their HDF5 file, as ALOHA's are."""

from collections import defaultdict

from objds.errors import SchemaError
from objds.importers.options import flags
from objds.importers.surveying.survey import Array, Part, Survey, reading
from objds.names import listing

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")


def refuse_untyped_images(survey: Survey) -> None:
    """Their sizes differ between sources, and --vary would give their bytes as numbers."""
    by_name: defaultdict[str, list[tuple[Part, Array]]] = defaultdict(list)
    for part in survey.parts:
        for array in part.arrays:
            if array.rows and [(one.type, len(one.shape)) for one in array.schema] == [("uint8", 1)]:
                by_name[array.schema[0].name].append((part, array))
    names = [
        name
        for name, found in by_name.items()
        if len({array.schema[0].shape for _, array in found}) > 1
        and survey.expected_type(name) is None
        and not survey.options.vary.matches(name)
        and _begins_like_an_image(name, *found[0])
    ]
    if names:
        raise SchemaError(
            f"The rows of {listing(names, 5)} are image files, padded to another size in each source. "
            f"Pass {flags('--type', [f'{name}=image' for name in names], 200)}"
        )


def _begins_like_an_image(name: str, part: Part, array: Array) -> bool:
    with reading(part.origin):
        return bool(next(array.read(0))[name][0].tobytes().startswith(_SIGNATURES))
