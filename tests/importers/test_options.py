import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from objds.errors import ConfigError
from tests.importers.helpers import write_hdf5


@pytest.mark.parametrize(
    ("option", "given"),
    [
        ("select", 0),
        ("skip", [1]),
        ("vary", True),
        ("mask", b"a"),
        ("types", "a=int8"),
        ("group", ["a", "b"]),
    ],
)
def test_options_of_the_wrong_kind(tmp_path, refused, option, given):
    np.save(tmp_path / "a.npy", np.arange(3))
    refused(ConfigError, f"^{option} is ", tmp_path / "a.npy", **{option: given})


COLUMNS = {"x0": [1], "x[0]": [2], "whys": [3], "why?": [4], "obs/a": [5], "obs/deep/b": [6]}


def write_columns(path):
    arrays = {name: np.array(column) for name, column in COLUMNS.items()}
    match path.suffix:
        case ".h5":
            write_hdf5(path, arrays)
        case ".npz":
            np.savez(path, **arrays)
        case ".npy":
            np.save(path, np.rec.fromarrays(list(arrays.values()), dtype=[(name, "i8") for name in arrays]))
        case ".parquet":
            pd.DataFrame(COLUMNS).to_parquet(path)
        case ".csv":
            pd.DataFrame(COLUMNS).to_csv(path, index=False)
        case ".jsonl":
            path.write_text(json.dumps({name: column[0] for name, column in COLUMNS.items()}))
    return path


@pytest.mark.parametrize("ending", ["h5", "npz", "npy", "parquet", "csv", "jsonl"])
def test_one_rule_for_names(tmp_path, values, ending):
    path = write_columns(tmp_path / f"a.{ending}")
    assert set(values(path, skip=["x[0]", "why?", "obs"])) == {"x0", "whys"}
    assert list(values(path, select=["why?", "x[0]", "x[0-9]"])) == ["why?", "x[0]", "x0"]
    values(path, types={"*": "int8", "obs": "float32", "obs/deep": "int16", "x[0]": "uint8"})
    expected = {"x[0]": "uint8", "obs/a": "float32", "obs/deep/b": "int16"}
    assert values.types == dict.fromkeys(COLUMNS, "int8") | expected


def test_a_glob_of_types_leaves_masks_alone(values, refused):
    table = pa.table({"a": [1, None]})
    assert values(table, mask="a", types={"*": "int8"}) == {"a": [1, 0], "a_valid": [True, False]}
    assert values.types == {"a": "int8", "a_valid": "bool"}
    refused(ConfigError, "--type 'b.' matches nothing", table, mask="a", types={"b*": "int8"})


def test_a_file_is_skipped_by_its_exact_name(tmp_path, write, values):
    for number, name in enumerate(["d1/a.csv", "d[1]/a.csv"]):
        write(f"in/{name}", f"x\n{number}\n")
    assert values(tmp_path / "in", skip="d[1]/a.csv") == {"x": [0]}


def test_a_name_that_comes_to_light_after_its_glob_matched(tmp_path, values, refused):
    path = write_hdf5(tmp_path / "a.h5", {"g1/a": [1], "g[1]/a": [2]})
    refused(ConfigError, r"write it as 'g\[\[\]1\]/a'", path, skip="g[1]/a")
    assert values(path, skip="g[[]1]/a") == {"g1/a": [1]}
