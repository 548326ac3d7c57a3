"""Small datasets to describe and show."""

import io
import json
import tempfile

from PIL import Image

from objds import DataConfig, DataSaver


def saved(location, attributes, batch, classes=None, name="looked-at", **options):
    config = DataConfig(**location, dataset_name=name, attributes=attributes, **options)
    with DataSaver(config) as saver, tempfile.TemporaryDirectory() as folder:
        if batch:
            saver(batch)
        if classes:
            with open(path := f"{folder}/classes.json", "w") as file:
                json.dump(classes, file)
            saver({"classes.json": path}, filetype=True)
    return config


def encoded(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
