"""Follows the three recipes of docs/architecture.md in a copy of the package, and uses what they add."""

import re
import shutil

import pytest

from tests.support.programs import ROOT, run_python

RECIPE = re.compile(r"^```python\n# (objds/\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ENTRIES = {
    "objds/datatypes/registry.py": (
        r"^KINDS.*= \($",
        r"from objds.datatypes.uuids import Uuid\n\g<0>Uuid,",
    ),
    "objds/importers/registry.py": (
        r"^_ENTRIES.*= \($",
        r'\g<0>Format("fasta", "fasta:survey_fasta", "fasta fa"),',
    ),
    "objds/torch/sources.py": (
        r"\Z",
        "from objds.sources import slices\nclass Slices(TensorSource, slices.Slices): ...",
    ),
}

A_TYPE = """
import json, pathlib, uuid
import objds, pytest
from objds.importers import export_data

ids = [uuid.UUID(int=number) for number in range(1, 6)]
config = objds.DataConfig.from_url("./ids", attributes=[("id", "uuid")])
with objds.DataSaver(config) as saver:
    saver({"id": ids})
    with pytest.raises(objds.errors.DataError, match="expected a UUID"):
        saver({"id": ["text"]})
assert json.loads(pathlib.Path("ids/commits/0000000001.json").read_text())["reader_features"] == ["uuid"]
with objds.DataEditor(config) as editor:
    editor.delete([0])
objds.compact(config)
reader = objds.Reader(config)
assert list(reader[:]["id"]) == ids[1:]
assert str(ids[1]) in reader.show()._repr_html_()
export_data(config, "ids.jsonl")
assert json.loads(pathlib.Path("ids.jsonl").read_text().splitlines()[0]) == {"id": str(ids[1])}
"""
A_FORMAT = """
import pathlib
import objds

pathlib.Path("genes").mkdir()
pathlib.Path("genes/a.fa").write_text(">one\\nAC\\nGT\\n>two\\nTT\\n")
pathlib.Path("genes/b.fasta").write_text(">three\\nG\\n")
objds.import_data("genes", objds.DataConfig.from_url("./all"))
rows = objds.Reader(objds.DataConfig.from_url("./all"))[:]
assert rows == {"name": ["one", "two", "three"], "sequence": ["ACGT", "TT", "G"]}
objds.import_data("genes", objds.DataConfig.from_url("./some"), skip=["name"])
assert objds.Reader(objds.DataConfig.from_url("./some"))[0] == {"sequence": "ACGT"}
"""
A_SOURCE = """
import numpy as np
import objds, objds.torch
from objds.sources.slices import Slices

config = objds.DataConfig.from_url("./volumes", attributes=[("ct", "int64", (4, 2))], max_object_size=256)
with objds.DataSaver(config) as saver:
    saver({"ct": np.arange(80).repeat(2).reshape(20, 4, 2)})
slices = Slices(objds.Reader(config))
assert len(slices) == 80 and slices[6]["ct"].tolist() == [6, 6]
with objds.Mix({"a": slices, "b": Slices(objds.Reader(config))}).batches(160, mode="epochs") as stream:
    assert sorted(next(stream)[0]["ct"][:, 0]) == sorted(2 * list(range(80)))

tensors = objds.torch.sources.Slices(objds.torch.Dataset(config))
first, second = (objds.torch.DataLoader(tensors, 16, shuffle=True) for _ in range(2))
batches = [next(iter(first))]
second.load_state_dict(first.state_dict())
seen = [number for batch in [*batches, *second] for number in batch["ct"][:, 0].tolist()]
assert sorted(seen) == list(range(80)) != seen
"""


@pytest.mark.slow
def test_a_type_a_format_and_a_source_each_take_one_file_and_one_entry(tmp_path):
    shutil.copytree(ROOT / "objds", tmp_path / "objds")
    for name, code in RECIPE.findall((ROOT / "docs/architecture.md").read_text()):
        (tmp_path / name).write_text(code)
    for name, (pattern, entry) in ENTRIES.items():
        text = (tmp_path / name).read_text()
        (tmp_path / name).write_text(re.sub(pattern, entry, text, count=1, flags=re.MULTILINE))
    program = A_TYPE + A_FORMAT + A_SOURCE + "print('finished')"
    assert run_python("-c", program, cwd=tmp_path).endswith("finished\n")
