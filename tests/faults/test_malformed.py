"""Commits and shards whose digests are right and whose contents are not."""

import bz2
import pickle
import resource
import zlib
from pathlib import Path

import blosc
import h5py
import numpy as np
import psutil
import pytest

from objds import DataConfig, DataSaver, ObjdsError, Reader
from objds.errors import FormatError, IntegrityError
from objds.format.arrays import stored_arrays
from objds.format.commit import seal
from objds.format.digest import block_checksum
from objds.format.keys import commit_key
from objds.format.table import BlockTable, encode_table
from tests.support.children import Child
from tests.support.numbered import save_numbered
from tests.support.tampering import forge_commit, forge_shard, image_and_table, overwrite, shards_of


def outcomes(config):
    """The first column, or the error, in cached and in index mode, with 200 MB of data to spare."""

    def read():
        cap = psutil.Process().memory_info().data + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        found = []
        for index in (False, True):
            try:
                found.append(np.asarray(Reader(config, 1, index=index, as_dict=False)[:3][0]).tolist())
            except ObjdsError as error:
                found.append(error)
        return found

    return Child(read).result()


def in_file(**changes):
    return lambda document: document["shards"][0]["files"][0].update(changes)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def consistently_huge(document):
    document["shards"][0]["rows"] = 2**31
    in_file(size=2**35 + 200, table_offset=2**35 + 100, values_size=2**35)(document)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (in_file(key="../other/shards/x.h5"), IntegrityError, "not a name"),
        (in_file(key="/etc/passwd"), IntegrityError, "not a name"),
        (in_file(digest="../../" + "a" * 26), IntegrityError, "not a name"),
        (lambda document: document.update(dataset_id="../../x"), IntegrityError, "not a name"),
        (in_file(size=10**18), IntegrityError, "whole number"),
        (in_file(table_offset=-8), IntegrityError, "whole number"),
        (lambda document: document["shards"][0].update(rows=2), IntegrityError, "can't hold 2 rows"),
        (consistently_huge, IntegrityError, r"\.h5"),
        (lambda document: document["schema"][0].update(shape=[2**40]), IntegrityError, "limit"),
        (lambda document: document["schema"][0].update(type="object"), IntegrityError, "unknown type"),
        (lambda document: document.update(additional=nested(50)), IntegrityError, "nested"),
        (lambda document: document.update(later=[[]] * 10**6), IntegrityError, "too many lists"),
        (lambda document: document.update(additional={"a": float("nan")}), IntegrityError, "JSON"),
        (lambda document: document.update(format=2), FormatError, "format 2"),
        (lambda document: document.update(reader_features=["masks"]), FormatError, "masks"),
    ],
)
def test_a_malformed_commit_is_refused(location, change, error, cause):
    config = save_numbered(location, 3, 3)
    forge_commit(config, change)
    for outcome in outcomes(config):
        with pytest.raises(error, match=cause):
            raise outcome


def test_nesting_beyond_the_parsers_stack(folder_location):
    config = save_numbered(folder_location, 3, 3)
    overwrite(config, commit_key(1), seal(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"))
    with pytest.raises(IntegrityError, match="nested"):
        Reader(config)


def test_unknown_keys_are_ignored_and_writer_features_stop_only_writers(folder_location):
    config = save_numbered(folder_location, 3, 3)
    forge_commit(
        config, lambda document: (document.update(later=1, writer_features=["x"]), in_file(later=2)(document))
    )
    assert outcomes(config) == [[0, 1, 2]] * 2
    with pytest.raises(FormatError, match="'x'"):
        DataSaver(config)


def edit_hdf5(config, path, edit):
    image, table = image_and_table(config)
    path.write_bytes(image)
    with h5py.File(path, "r+") as file:
        edit(file)
    forge_shard(config, path.read_bytes(), table)


def test_a_pickled_attribute_runs_nothing(location, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    def plant(file):
        for node in (file, file["number"]):
            for name in ("TITLE", "FILTERS", "objds_type"):
                node.attrs[name] = np.bytes_(pickle.dumps(Trap(), 0))

    config = save_numbered(location, 3, 3)
    edit_hdf5(config, tmp_path / "shard", plant)
    assert outcomes(config) == [[0, 1, 2]] * 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_data_outside_the_shard_is_never_served(location, tmp_path, way):
    outside = str(tmp_path / "outside.h5")
    with h5py.File(outside, "w") as file:
        file["number"] = [7, 7, 7]

    def point_outside(file):
        file.move("number", "hidden")
        if way == "link":
            file["number"] = h5py.ExternalLink(outside, "number")
        elif way == "storage":
            file.create_dataset("number", (3,), "i8", external=[(outside, 0, 24)])
        else:
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(outside, "number", (3,))
            file.create_virtual_dataset("number", layout)

    config = save_numbered(location, 3, 3)
    edit_hdf5(config, tmp_path / "shard", point_outside)
    cached, indexed = outcomes(config)
    assert "not stored in the file itself" in str(cached)
    assert indexed == [0, 1, 2]


def replace_block(config, array, stored):
    (shard,), (image, table) = shards_of(config), image_and_table(config)
    blocks = BlockTable(table, shard, stored_arrays(tuple(config.attributes)), "").blocks
    place = len(image) if shard.compressed else blocks[array].offset
    records = blocks[array].records.copy()
    records[0] = place, len(stored), block_checksum(stored)
    blocks[array] = blocks[array]._replace(records=records)
    forge_shard(config, image[:place] + stored + image[place + len(stored) :], encode_table(blocks))


@pytest.mark.parametrize(
    ("complib", "compress"), [("zlib", zlib.compress), ("bzip2", bz2.compress), ("blosc", blosc.compress)]
)
def test_a_chunk_that_inflates_past_its_size(folder_location, complib, compress):
    config = save_numbered(folder_location, 8000, 8000, compressor={"complib": complib, "complevel": 1})
    replace_block(config, 0, compress(bytes(2**20)))
    for outcome in outcomes(config):
        assert "does not inflate to its stated" in str(outcome)


@pytest.mark.parametrize("offsets", [[0, 2, 2**40], [-4, 2, 4], [0, 3, 2], [0, 1, 4]])
def test_offsets_that_lead_astray(folder_location, offsets):
    config = DataConfig(**folder_location, dataset_name="d", attributes=("tokens", "int32", (None,)))
    with DataSaver(config) as saver:
        saver({"tokens": [[1, 2], [3, 4]]})
    replace_block(config, 0, np.array(offsets).tobytes())
    for outcome in outcomes(config):
        assert "impossible place or shape" in str(outcome)
