"""Class names, for the attributes that can have them."""

import warnings

from objds.errors import DataError, ObjdsWarning
from objds.fetching.storage import RowStorage
from objds.views.classes import Classes, classes_by_attribute


def usable_classes(source: RowStorage) -> Classes:
    """A source's classes, or none if `classes.json` is the user's own file: names are optional here."""
    try:
        classes = classes_by_attribute(source)
    except DataError as error:
        warnings.warn(f"Classes go by their numbers. {error}", ObjdsWarning, stacklevel=2)
        return {}
    integers = {one.name for one in source.snapshot.schema if one.type.startswith(("int", "uint"))}
    return {name: names for name, names in classes.items() if name in integers}
