"""Real photographs, from scikit-learn's package, saved in the ways that people save them."""

import io
from functools import cache
from importlib import metadata

import numpy as np
from PIL import Image

import objds


@cache
def photo(name="china", size=(500, 375)):
    path = metadata.distribution("scikit-learn").locate_file(f"sklearn/datasets/images/{name}.jpg")
    return Image.open(path).resize(size, Image.LANCZOS)


def encoded(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **({"quality": 90} if format == "JPEG" else {}) | options)
    return file.getvalue()


@cache
def snapshot(number):
    """A small JPEG, unlike that of any other number."""
    left, top = number * 7 % 400, number * 13 % 300
    part = (left, top, left + 64 + number % 5 * 8, top + 48 + number % 3 * 8)
    return encoded(photo(("china", "flower")[number % 2]).crop(part))


def save_photos(location, rows=96, broken=(), **options):
    """`image` and its row's `number`, in shards of a dozen rows or so."""
    attributes = [("image", "image", ()), ("number", "int64", ())]
    config = objds.DataConfig(
        **location, dataset_name="photos", attributes=attributes, max_object_size=24_000, **options
    )
    images = [snapshot(row)[:700] if row in broken else snapshot(row) for row in range(rows)]
    with objds.DataSaver(config) as saver:
        saver({"image": images, "number": np.arange(rows)})
    return config
