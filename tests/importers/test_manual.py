"""Runs each command of the manual's table "What do I run?" on small files of its kind."""

import re
import shlex
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from objds import DataConfig, Reader
from tests.importers.helpers import encoded_image, write_hdf5, write_tar
from tests.support.command import objds
from tests.support.programs import ROOT

TABLE = (ROOT / "docs/importing.md").read_text().split("## What do I run?")[1].split("##")[0]
COMMANDS = re.findall(r"`objds ((?:import|link) [^`]+)`", TABLE)
X, Y = np.arange(12.0).reshape(4, 3), np.arange(4)


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def photos():
    for name in ("cat", "dog"):
        write(f"photos/{name}/1.jpg", encoded_image(9, "JPEG"))
    return 2, 0, "image label"


def scenes():
    write("scenes/images/1.jpg", encoded_image(9, "JPEG"))
    Path("scenes/masks").mkdir()
    Image.new("L", (3, 2)).save("scenes/masks/1.png")
    return 1, 0, "image mask"


def captioned():
    write("captioned/1.png", encoded_image(9))
    write("captioned/metadata.csv", b"file_name,text\n1.png,a cat\n")
    return 1, 0, "image text"


def speech():
    from tests.support.sounds import sound_file

    write("speech/1.flac", sound_file(0.1))
    return 1, 0, "audio"


def videos():
    from tests.support.videos import write_video

    write_video(Path("videos/1.mp4"))
    return 30, 1, "video"


def shard():
    write_tar("shard-0.tar", [("a.png", encoded_image(9)), ("a.cls", b"3")])
    return 1, 0, "__key__ cls png"


def part():
    import pandas as pd

    pd.DataFrame({"y": Y}).to_parquet("part-0.parquet")
    return 4, 0, "y"


def reviews():
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_dict({"text": ["a", "b"]}), "test": Dataset.from_dict({"text": ["c"]})}
    DatasetDict(splits).save_to_disk("reviews")
    return 2, 0, "text"


def events():
    import deltalake
    import pyarrow as pa

    deltalake.write_deltalake("events", pa.table({"y": Y}))
    return 4, 0, "y"


def corpus():
    from tests.support.megatron import write_corpus

    write_corpus(Path("corpus"), [[[1, 2]], [[3]]])
    return 2, 0, "tokens"


def x():
    np.save("x.npy", X)
    np.save("y.npy", Y)
    return 4, 0, "x y"


def arrays():
    np.savez("arrays.npz", x=X, y=Y)
    return 4, 0, "x y"


def scans():
    write_hdf5(Path("scans.h5"), {"x": X, "y": Y})
    return 4, 0, "x y"


def trials():
    with h5py.File("trials.mat", "w", userblock_size=512) as file:
        file.create_dataset("x", data=X.T).attrs["MATLAB_class"] = np.bytes_("double")
    with open("trials.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return 4, 0, "x"


def frame():
    import pandas as pd

    pd.DataFrame({"y": Y}).to_hdf("frame.h5", key="df")
    return 4, 0, "df/y"


def temperatures():
    import xarray as xr

    return xr.DataArray(X, {"time": xr.date_range("2020", periods=4), "lat": [0, 30, 60]}, name="t")


def era():
    temperatures().to_netcdf("era_2020.nc")
    return 4, 0, "t time"


def weather():
    temperatures().to_zarr("weather.zarr", zarr_format=2)
    return 4, 0, "t time"


def cells():
    import anndata
    from scipy import sparse

    anndata.AnnData(sparse.csr_matrix(X)).write_h5ad("cells.h5ad")
    return 4, 0, "X obs/_index"


def flows():
    write_hdf5(Path("flows/calm.hdf5"), {"speed": np.zeros((2, 5, 8))})
    return 10, 2, "speed"


def pusht():
    from tests.support.lerobot import CAMERAS, write_lerobot

    write_lerobot(Path("pusht"), "3.0")
    return 39, 3, f"action frame_index episode_index task_index task {' '.join(CAMERAS)}"


def lift():
    write_hdf5(
        Path("lift.hdf5"), {"data/demo_0/actions": X, "data/demo_1/actions": X, "mask/train": [b"demo_0"]}
    )
    return 8, 2, "actions"


def episodes():
    for number in range(2):
        datasets = {"action": X, "observations/images/top": np.zeros((4, 8, 8, 3), "uint8")}
        write_hdf5(Path(f"episodes/episode_{number}.hdf5"), datasets)
    return 8, 2, "action observations/images/top"


def old():
    shutil.copytree(next((Path(__file__).parent / "matorage_data").iterdir()), "old")
    return 10, 0, "image target weight even word"


def source_of(command):
    """The source's first word, which names the function that writes it and gives its rows, logs and attributes."""
    return re.search("[a-z]+", command.split()[1])[0]


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS, ids=source_of)
def test_a_command_of_the_table_gives_a_dataset(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows, logs, names = globals()[source_of(command)]()
    verb, *words = shlex.split(command)
    for each in {verb, "import"}:
        objds(each, *(word.replace("DEST", f"./{each}") for word in words))
        with Reader(DataConfig.from_url(f"./{each}")) as reader:
            assert (len(reader), len(reader.logs), set(reader[:])) == (rows, logs, set(names.split()))


def test_the_table_was_found():
    assert len(COMMANDS) > 20
