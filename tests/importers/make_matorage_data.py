"""Writes matorage_data/ with the real matorage.

Run it in an environment of its own, with matorage 0.3.0 and minio==6.0.2. Names are random, so every run gives
other files with the same rows.
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
from matorage import DataAttribute, DataConfig, DataSaver

ROOT = Path(__file__).absolute().parent / "matorage_data"


def rows(start, stop):
    number = np.arange(start, stop)
    return {
        "image": (number[:, None, None] + np.arange(6).reshape(2, 3)).astype("uint8"),
        "target": number,
        "weight": (number[:, None] / [2, 4]).astype("float32"),
        "even": number % 2 == 0,
        "word": np.array([f"w{one}" for one in number], "S4"),
    }


def new_config():
    return DataConfig(
        endpoint="./",  # matorage stores its endpoint, and this one says nothing of the machine
        dataset_name="tiny",
        additional={"mode": "train"},
        compressor={"complib": "zlib", "complevel": 4},
        max_object_size=27 * 4,
        attributes=[
            DataAttribute("image", "uint8", (2, 3)),
            DataAttribute("target", "int64", (1,)),
            DataAttribute("weight", "float32", 2),
            DataAttribute("even", "bool", (1,)),
            DataAttribute("word", "string", (1,), itemsize=4),
        ],
    )


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    ROOT.mkdir()
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as folder, DataSaver(new_config()) as saver:
        vocabulary = Path(folder, "vocab.txt")
        vocabulary.write_text("cat\ndog\n")
        saver(rows(0, 7))
        saver({"vocab": str(vocabulary)}, filetype=True)
    with DataSaver(new_config()) as saver:
        saver(rows(7, 10))


if __name__ == "__main__":
    main()
