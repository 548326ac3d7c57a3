import io
import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from objds import Reader


def write_hdf5(path, datasets, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options)
    return path


def assert_same(found, expected):
    """Equal names, types, shapes and values."""
    assert set(found) == set(expected)
    for name, values in expected.items():
        if isinstance(values, np.ndarray):
            _assert_same_array(found[name], values, name)
            continue
        assert len(found[name]) == len(values), name
        for one, other in zip(found[name], values, strict=True):
            if isinstance(other, np.ndarray):
                _assert_same_array(one, other, name)
            else:
                assert one == other, name


def _assert_same_array(found, expected, name):
    native = (
        expected.astype(expected.dtype.newbyteorder("=")) if expected.dtype.byteorder == ">" else expected
    )
    assert (found.dtype, found.shape) == (native.dtype, native.shape), name
    assert found.tobytes() == native.tobytes(), name


def stored_file(config, name):
    with Reader(config) as reader:
        return Path(reader.get_filetype_from_key(name)).read_bytes()


def stored_json(config, name):
    return json.loads(stored_file(config, name))


def encoded_image(shade, kind="PNG"):
    Image.new("RGB", (3, 2), (shade, 0, 0)).save(encoded := io.BytesIO(), kind)
    return encoded.getvalue()


def values_of(config):
    """All rows as plain lists, with None for NaN."""

    def plain(value):
        if isinstance(value, np.ndarray):
            return plain(value.tolist())
        return (
            [plain(item) for item in value] if isinstance(value, list) else None if value != value else value
        )

    with Reader(config) as reader:
        return {name: plain(column) for name, column in reader[:].items()}


def noted(report, text):
    return any(text in note for note in report.notes)


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path
