"""Saves scikit-learn's handwritten digits, trains a small model from them, and prints its accuracy.

    python examples/digits.py                            # in a temporary folder
    python examples/digits.py --endpoint 127.0.0.1:9000  # on MinIO, with AWS_ACCESS_KEY_ID and its secret set

The digits are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import tempfile

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

from objds import DataConfig, DataSaver, ObjdsError
from objds.torch import Dataset


def save(endpoint, mode, images, targets):
    config = DataConfig(
        endpoint=endpoint,
        dataset_name="digits",
        additional={"mode": mode},
        attributes=[("image", "uint8", (8, 8)), ("target", "int64", (1,))],
    )
    with DataSaver(config, refresh=True) as saver:
        saver({"image": images, "target": targets})
    print(f"saved {config.get_length} rows to {config.url}")
    return config


def main(endpoint):
    digits = load_digits()
    train = Dataset(save(endpoint, "train", digits.images[:1500], digits.target[:1500]))
    test = Dataset(save(endpoint, "test", digits.images[1500:], digits.target[1500:]))

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        for images, targets in DataLoader(train, batch_size=64, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images / 16), targets).backward()
            optimizer.step()

    images, targets = test[:]
    print(f"accuracy: {(model(images / 16).argmax(1) == targets).float().mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--endpoint", help="host:port, a URL or a folder")
    with tempfile.TemporaryDirectory() as folder:
        try:
            main(parser.parse_args().endpoint or folder)
        except ObjdsError as error:
            raise SystemExit(str(error)) from None
