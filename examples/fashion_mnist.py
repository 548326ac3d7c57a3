"""Saves Fashion-MNIST, reads it back byte for byte in both modes, and trains from it.

    python examples/fashion_mnist.py --endpoint 127.0.0.1:9000  # with AWS_ACCESS_KEY_ID and its secret set

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, MIT licence). Its four .gz
files are in Debian's and Ubuntu's package dataset-fashion-mnist; --data names another folder that has them.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from objds import DataConfig, DataSaver, ObjdsError, Reader
from objds.torch import Dataset


def save_and_compare(endpoint, data, mode):
    stem = {"train": "train", "test": "t10k"}[mode]
    pixels = gzip.decompress((data / f"{stem}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = np.frombuffer(
        gzip.decompress((data / f"{stem}-labels-idx1-ubyte.gz").read_bytes())[8:], np.uint8
    )
    config = DataConfig(
        endpoint=endpoint,
        dataset_name="fashion-mnist",
        additional={"mode": mode},
        attributes=[("image", "uint8", (28, 28)), ("target", "int64", (1,))],
    )
    with DataSaver(config, refresh=True) as saver:
        saver({"image": np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28), "target": labels})
    for index in (False, True):
        with Reader(config, index=index) as reader:
            rows = reader[:]
        if rows["image"].tobytes() != pixels or not np.array_equal(rows["target"][:, 0], labels):
            raise SystemExit(f"{mode} differs with index={index}")
    print(f"{config.url}: {config.get_length} rows, identical in cached and index mode")
    return config


def main(endpoint, data, epochs):
    train, test = (Dataset(save_and_compare(endpoint, data, mode)) for mode in ("train", "test"))
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for _ in range(epochs):
        for images, targets in DataLoader(train, batch_size=256, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images / 255), targets).backward()
            optimizer.step()
        images, targets = test[:]
        print(f"accuracy: {(model(images / 255).argmax(1) == targets).float().mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--endpoint", help="host:port, a URL or a folder")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(
            f"{arguments.data} is missing: install the package dataset-fashion-mnist, or pass --data"
        )
    with tempfile.TemporaryDirectory() as folder:
        try:
            main(arguments.endpoint or folder, arguments.data, arguments.epochs)
        except ObjdsError as error:
            raise SystemExit(str(error)) from None
