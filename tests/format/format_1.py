"""The values in `released/format-1`, and how they were stored.

That folder is what format 1 wrote, and is never written again: later releases must open it as it is.
"""

import io
import json

import numpy as np
import torch
from PIL import Image

import objds.torch
from objds import DataAttribute, DataConfig, DataSaver, Reader, SampleLog
from objds.schema import NUMBER_TYPES
from tests.support.programs import run_python

ATTRIBUTES = [
    *(DataAttribute(f"numbers/{kind}", kind, (2,)) for kind in NUMBER_TYPES),
    DataAttribute("_v_row 100%", "int64", (1,)),
    DataAttribute("code", "string", (), 6),
    DataAttribute("points", "float32", (None, 3)),
    DataAttribute("grid", "uint8", (None, None)),
    *(DataAttribute(kind, kind) for kind in ("str", "bytes", "json", "image")),
]
COMPRESSORS = [
    None,
    *({"complib": name, "complevel": 5} for name in ("zlib", "bzip2", "blosc:zstd", "blosc:lz4")),
]
ROWS_A_WRITE = 4
FIRST_KEPT_VERSION = 98
BATCH = 4


def row(number):
    return {
        **{
            one.name: (np.array([number % 2, number]) % 100).astype(one.dtype)
            for one in ATTRIBUTES[: len(NUMBER_TYPES)]
        },
        "_v_row 100%": np.array([number]),
        "code": f"é{number}".encode(),
        "points": np.full((number % 3, 3), number / 2, np.float32),
        "grid": np.full((number % 2, number % 4), number, np.uint8),
        "str": "ü" * (number % 3),
        "bytes": bytes([number, 0]) * (number % 2),
        "json": {"row": number, "more": [None, True]},
        "image": np.full((2, 3, 3), number, np.uint8),
    }


def dataset_config(folder, **options):
    return DataConfig(folder, dataset_name="every thing", additional={"é": [1, None], "a": "b"}, **options)


def numbered(folder):
    return objds.torch.Dataset(dataset_config(folder), columns=["_v_row 100%"])


def write(folder):
    _write_dataset(folder)
    _write_sample_log(folder / "log")
    loader = objds.torch.DataLoader(numbered(folder), BATCH, shuffle=True, seed=3, lanes=2)
    batches, stream = iter(loader), Reader(dataset_config(folder)).batches(BATCH, "epochs", seed=3)
    next(batches), next(stream)
    states = {"loader": loader.state_dict(), "stream": stream.state_dict()}
    states["loader_rest"] = [numbers.tolist() for (numbers,) in batches]
    states["stream_next"] = [next(stream)[0]["_v_row 100%"][:, 0].tolist() for _ in range(6)]
    (folder / "states.json").write_text(json.dumps(states) + "\n")


def batch(numbers):
    rows = [row(number) for number in numbers]
    for one in rows:
        encoded = io.BytesIO()
        Image.fromarray(one["image"]).save(encoded, "PNG")
        one["image"] = encoded.getvalue()
    return {attribute.name: [one[attribute.name] for one in rows] for attribute in ATTRIBUTES}


def _write_dataset(folder):
    for _ in range(FIRST_KEPT_VERSION - 1):  # Enough versions for a checkpoint.
        with DataSaver(dataset_config(folder, attributes=("x", "int8")), refresh=True):
            pass
    for number, compressor in enumerate(COMPRESSORS):
        config = dataset_config(folder, attributes=ATTRIBUTES, compressor=compressor)
        with DataSaver(config, refresh=number == 0, write_id=f"write-{number}") as saver:
            rows = batch(range(number * ROWS_A_WRITE, (number + 1) * ROWS_A_WRITE))
            if number % 2:
                saver.append_log(f"log/{number}", rows, anchors={"train": [1, 2], "validation": [3]})
            else:
                saver(rows)
            if number == 2:
                (folder / "vocab").write_bytes(b"one\ntwo\n")
                saver({"vocab.txt": folder / "vocab"}, filetype=True)
                (folder / "vocab").unlink()
    run_python("-m", "objds", "gc", config.url, "--keep-versions", len(COMPRESSORS), "--yes")


def _write_sample_log(folder):
    loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    for rank in (0, 1):
        with SampleLog(folder, loader, rank=rank, world_size=2) as log:
            for step in range(3):
                indices = np.array([0, 1]) + 4 * step + 2 * rank
                log.save_train_tensors({"dataset_sample_index": indices, "loss": indices / 4}, step_idx=step)
            log.flush()
            log.save_train_tensors({"loss": [-1.0, float("nan")]}, step_idx=1)
            log.save_train_tensors({"late": torch.ones(2, 3, dtype=torch.bfloat16)}, step_idx=2)
    with SampleLog(DataConfig.from_url(folder, compressor=COMPRESSORS[1]), rank=0, world_size=1) as log:
        log.save_eval_tensors({"trajectory_sample_index": [7, 3], "energy": [0.75, 0.25]}, step_idx=2)
        log.flush()
        log.save_eval_tensors(
            {"trajectory_sample_index": [3, 5], "energy": [3.0, 5.0]}, step_idx=2, update=True
        )
