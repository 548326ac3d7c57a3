import json

import h5py
import pytest

from objds import SampleLog
from objds.errors import IntegrityError
from objds.format.commit import seal
from tests.samplelog.helpers import loader, rows, trained


@pytest.fixture(autouse=True)
def _saved(folder):
    with SampleLog(folder, loader()) as log:
        log.save_train_tensors(rows(4, 5), 1)
        log.save_train_tensors(rows(0, 1, 2), 0)


def rewrite(path, change):
    document = json.loads(path.read_bytes())
    del document["digest"]
    change(document)
    path.write_bytes(seal(json.dumps(document).encode()))


def test_a_shard_is_plain_hdf5_with_a_row_for_each_save(folder):
    (path,) = (folder / "shards").iterdir()
    with h5py.File(path) as file:
        assert (file["step"][:].tolist(), file["samples"][:].tolist()) == ([0, 1], [3, 2])
        assert file["values/loss/values"][:].tolist() == [0, 0.5, 1, 2, 2.5]


def test_a_changed_byte_is_noticed(folder):
    (path,) = (folder / "shards").iterdir()
    with h5py.File(path) as file:
        offset = file["values/loss/values"].id.get_offset()
    stored = bytearray(path.read_bytes())
    stored[offset] ^= 1
    path.chmod(0o644)
    path.write_bytes(stored)
    with pytest.raises(IntegrityError, match=path.name):
        trained(SampleLog(folder), "loss")


@pytest.mark.parametrize(
    "change",
    [
        {"schema": None},
        {"schema": []},
        {"schema": ["step", "int64"]},
        {"schema": [{"name": "step", "type": "object"}]},
        {"part": ["train"]},
        {"rank": 1},
        {"world_size": True},
        {"writer": 3},
        {"update_by": "loss"},
        {"first_step": -1},
        {"last_step": 2},
        {"last_stamp": 5},
        {"last_stamp": 2**70},
        {"rows": 1},
    ],
    ids=str,
)
def test_a_false_entry_is_refused(folder, change):
    rewrite(folder / "commits/0000000002.json", lambda commit: commit["shards"][0].update(change))
    with pytest.raises(IntegrityError, match="damaged"):
        trained(SampleLog(folder))


@pytest.mark.parametrize(
    "change", [{"batch_size": 0}, {"n_samples_per_epoch": 99}, {"regular": "yes"}], ids=str
)
def test_false_sizes_are_refused(folder, change):
    (folder / "commits/0000000002.json").unlink()
    rewrite(folder / "commits/0000000001.json", lambda commit: commit["layout"].update(change))
    with pytest.raises(IntegrityError, match=r"0000000001\.json is damaged"):
        SampleLog(folder)
