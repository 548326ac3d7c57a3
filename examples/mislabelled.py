"""Plants wrong labels among handwritten digits, finds them from the losses logged in training, and fixes them.

    python examples/mislabelled.py --plot mislabelled.png

A network learns the common pattern before the exceptions, so a mislabelled row keeps a high loss.
The digits are the UCI "Optical Recognition of Handwritten Digits" set, by E. Alpaydin and C. Kaynak.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from objds import DataConfig, DataEditor, DataSaver, Reader, SampleLog, tag
from objds.torch import DataLoader, Dataset

EPOCHS, PLANTED, SHOWN = 15, 90, 24


def save_with_wrong_labels(folder):
    digits, random = load_digits(), np.random.default_rng(0)
    labels = digits.target.copy()
    planted = random.choice(len(labels), PLANTED, replace=False)
    labels[planted] = (labels[planted] + random.integers(1, 10, PLANTED)) % 10
    config = DataConfig.from_url(folder, attributes=[("image", "uint8", (8, 8)), ("label", "int64", ())])
    with DataSaver(config) as saver:
        saver({"image": digits.images, "label": labels})
    return config, planted


def train(dataset, log_folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    loader = DataLoader(dataset, batch_size=64, shuffle=True)
    with SampleLog(log_folder, loader) as log:
        for epoch in range(EPOCHS):
            for batch, (images, labels, indices) in enumerate(loader):
                losses = torch.nn.functional.cross_entropy(model(images / 16), labels, reduction="none")
                log.save_train_tensors(
                    {"dataset_sample_index": indices, "loss": losses}, epoch_idx=epoch, batch_idx=batch
                )
                optimizer.zero_grad()
                losses.mean().backward()
                optimizer.step()
    return model


def logged_losses(log_folder):
    """A line for each epoch, and a column for each row of the dataset."""
    log = SampleLog(log_folder)
    losses = np.full((EPOCHS, log.n_samples_per_epoch), np.nan)
    for epoch in range(EPOCHS):
        logged = log.read_train_tensors(epoch_idx=epoch, as_numpy=True)
        losses[epoch, logged["dataset_sample_index"]] = logged["loss"]
    return losses


def fix(config, dataset, model, suspects):
    """Gives the suspects the network's own guess, in a new version."""
    images, _, _ = dataset[suspects]
    with DataEditor(config, version=dataset.version) as edit, torch.no_grad():
        edit.update(suspects, {"label": model(images / 16).argmax(1)})
    tag(config, "model-labelled")


def wrong_labels(config, version):
    with Reader(config, columns=["label"], version=version) as reader:
        return (reader[:]["label"] != load_digits().target).sum()


def plot(dataset, losses, planted, suspects, path):
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subfigures(1, 2)
    curves = left.subplots()
    others = np.setdiff1d(np.arange(losses.shape[1]), planted)
    for rows, name in ((others, "other rows"), (planted, "planted errors")):
        low, median, high = np.percentile(losses[:, rows], [5, 50, 95], axis=1)
        curves.plot(median, label=name)
        curves.fill_between(range(EPOCHS), low, high, alpha=0.2)
    curves.set(xlabel="epoch", ylabel="loss", title="Median loss, and 5th to 95th percentile")
    curves.legend(loc="upper left")
    right.suptitle("The rows with the highest mean loss")
    for axes, row in zip(right.subplots(4, SHOWN // 4).flat, suspects, strict=False):
        image, label, _ = dataset[row]
        axes.imshow(image, cmap="gray_r")
        axes.set_title(f"#{row}: “{label}”", fontsize=9)
        axes.set_axis_off()
    figure.savefig(path, dpi=120)


def main(plot_path):
    with tempfile.TemporaryDirectory() as folder:
        config, planted = save_with_wrong_labels(Path(folder, "digits"))
        dataset = Dataset(config, with_index=True)
        model = train(dataset, Path(folder, "log"))
        losses = logged_losses(Path(folder, "log"))
        suspects = np.argsort(-losses.mean(axis=0))[:PLANTED]
        plot(dataset, losses, planted, suspects, plot_path)
        fix(config, dataset, model, suspects)
        before, after = wrong_labels(config, 1), wrong_labels(config, "model-labelled")
    found = np.isin(suspects, planted).sum()
    print(f"{found} of the {PLANTED} rows with the highest loss are planted errors; see {plot_path}")
    print(f"Wrong labels: {before} in version 1, and {after} in the version tagged model-labelled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="mislabelled.png", help="where to write the plot")
    main(parser.parse_args().plot)
