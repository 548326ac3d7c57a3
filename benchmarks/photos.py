"""JPEGs made of the photographs that scikit-image and scikit-learn ship, and what the peers do with one."""

import io
import math
import random
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.workloads import Workload, WrongRows

SIDE = 224
SIZE = (500, 375)
SOURCES = {
    "scikit-image": [
        f"skimage/data/{name}"
        for name in ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
    ],
    "scikit-learn": ["sklearn/datasets/images/china.jpg", "sklearn/datasets/images/flower.jpg"],
}


@dataclass(frozen=True)
class Photos(Workload):
    """`source` is a folder with a file for each row. Loaders give random crops of them."""

    def path(self, number: int) -> Path:
        return self.source / f"{number}.jpg"

    def files(self):
        return ((self.path(number).read_bytes(), number) for number in range(self.rows))

    def check(self, values, numbers) -> None:
        """The crops are random, so only their form is known. The tests compare objds's pixels with Pillow's."""
        values = np.asarray(values)
        if (values.shape, values.dtype) != ((len(numbers), *self.shape), self.dtype):
            raise WrongRows(f"{self.name}: a batch of {values.dtype} {values.shape}.")
        if not np.ptp(values[:, :, ::8, ::8], axis=(1, 2, 3)).all():
            raise WrongRows(f"{self.name}: a blank image among the rows {numbers}.")


def generate(folder: Path, rows: int, batch: int) -> Photos:
    originals = [
        Image.open(metadata.distribution(package).locate_file(path)).convert("RGB")
        for package, paths in SOURCES.items()
        for path in paths
    ]
    chance, parts = random.Random(0), []
    for original in originals * 8:
        zoom = min(original.width / SIZE[0], original.height / SIZE[1]) * chance.uniform(0.85, 1)
        width, height = zoom * SIZE[0], zoom * SIZE[1]
        left, top = chance.uniform(0, original.width - width), chance.uniform(0, original.height - height)
        parts.append(original.resize(SIZE, Image.LANCZOS, (left, top, left + width, top + height)))
    photos = Photos("photos", max(rows, 2 * batch), (3, SIDE, SIDE), "uint8", batch, folder / "photos")
    photos.source.mkdir()
    for number in range(photos.rows):
        chance.choice(parts).save(photos.path(number), quality=90)
    return photos


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """Left, top, width and height of a random resized crop with the usual ranges."""
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            return random.randint(0, width - across), random.randint(0, height - down), across, down
    return 0, 0, width, height


def augmented(file) -> np.ndarray:
    """The calls that torchvision's loader, RandomResizedCrop, RandomHorizontalFlip and PILToTensor make."""
    image = Image.open(file if isinstance(file, Path) else io.BytesIO(file)).convert("RGB")
    left, top, width, height = random_box(*image.size)
    image = image.crop((left, top, left + width, top + height)).resize((SIDE, SIDE), Image.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.FLIP_LEFT_RIGHT)
    return np.array(image).transpose(2, 0, 1)
