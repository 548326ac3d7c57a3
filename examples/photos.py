"""Trains on a folder of photos with augmentation. Kill it and run it again: it ends with the same weights.

    python examples/photos.py --photos ~/pets --work ./run  # a folder for each class
    python examples/photos.py --demo                        # trains twice, kills the second run, and compares

The demo cuts its photos from the two that scikit-learn ships, by the Flickr users danielbuechele and vultilion
(CC BY 2.0).
"""

import argparse
import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np
import torch

from objds import DataConfig, ImageDecoder, ObjdsError, import_data
from objds.torch import DataLoader, Dataset

EPOCHS = 4
SAVE_EVERY = 5


def jitter(batch, rng):
    """`rng` depends on the batch's place in the run alone, so a resumed run draws the same numbers."""
    images, labels = batch
    brightness = torch.from_numpy(rng.uniform(0.7, 1.3, (len(images), 1, 1, 1))).float()
    return images * brightness / 255 - 0.5, labels


def train(photos, work, threads):
    config = DataConfig(endpoint=work.resolve() / "store", dataset_name="photos")
    if not config.get_length:
        import_data(photos, config)
    dataset = Dataset(config, columns=["image", "label"], on_error="substitute")
    training, validation, _ = dataset.split(0.8, 0.2, shuffle=True)
    training = training.with_options(decode={"image": ImageDecoder(48, crop="random", flip=True)})
    validation = validation.with_options(decode={"image": ImageDecoder(48, crop="center")})
    loader = DataLoader(training, 16, shuffle=True, batch_transform=jitter, num_threads=threads)

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 5, stride=2),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Dropout(0.2),
        torch.nn.Linear(64, len(dataset.classes)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    parts, path, step = {"model": model, "optimizer": optimizer, "loader": loader}, work / "checkpoint.pt", 0
    if path.exists():
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]
        print(f"resumed at step {step}")

    while step < EPOCHS * len(loader):
        for images, labels in loader:
            torch.manual_seed(step)  # For dropout. The pixels need no seeding.
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            step += 1
            if step % SAVE_EVERY == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **states}, f"{path}.new")
                os.replace(f"{path}.new", path)  # A kill leaves the old checkpoint or the new.
                print(f"saved step {step}", flush=True)

    model.eval()
    with torch.no_grad():
        right = sum((model(x / 255 - 0.5).argmax(1) == y).sum().item() for x, y in DataLoader(validation, 64))
    weights = hashlib.sha256(b"".join(one.numpy().tobytes() for one in model.state_dict().values()))
    print(f"accuracy {right / len(validation):.3f}, weights {weights.hexdigest()}")


def demo(folder):
    from kill_and_resume import compare_runs
    from PIL import Image
    from sklearn.datasets import load_sample_image

    rng = np.random.default_rng(0)
    for name in ("china", "flower"):
        (folder / "photos" / name).mkdir(parents=True)
        pixels = load_sample_image(f"{name}.jpg")
        for number, (top, left) in enumerate(rng.integers((277, 440), size=(200, 2))):
            part = Image.fromarray(pixels[top : top + 150, left : left + 200])
            part.save(folder / "photos" / name / f"{number}.jpg")

    compare_runs(__file__, folder, "saved step 25", [f"--photos={folder / 'photos'}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--photos", type=Path, help="a folder that holds a folder of images for each class")
    source.add_argument("--demo", action="store_true")
    parser.add_argument("--work", type=Path, default=Path("run"), help="for the dataset and the checkpoint")
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    options = parser.parse_args()
    try:
        if options.demo:
            with tempfile.TemporaryDirectory() as folder:
                demo(Path(folder))
        else:
            train(options.photos, options.work, options.threads)
    except ObjdsError as error:
        raise SystemExit(str(error)) from None
