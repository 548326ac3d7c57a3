import itertools
import os
import shutil
from contextlib import suppress

import pytest

from objds import DataConfig
from objds.errors import NotFoundError
from objds.format import keys
from objds.maintain.remove import remove_dataset
from tests.support.children import Child
from tests.support.command import flip_a_byte, objds, objds_json, read_numbers, save, stored_keys
from tests.support.crashes import crash_at
from tests.support.numbered import save_numbered


def test_rm_needs_yes_and_touches_only_its_own_objects(location):
    config = save_numbered(location, 4, 2)
    neighbour = save_numbered(location, 1, 2, additional={"mode": "test"})
    config.store().put("shards/notes.txt", [b"someone's"])
    assert "2 shards" in objds("rm", config, status=1).stdout
    assert read_numbers(config) == [0, 1, 2, 3]
    assert objds_json("rm", config, "--yes")["shards"]["objects"] == 2
    assert stored_keys(config) == ["shards/notes.txt"]
    assert read_numbers(neighbour) == [0]
    assert "no dataset" in objds("rm", config, "--yes", status=1).stderr


def test_a_folder_of_datasets_is_not_a_dataset(folder_location):
    config = save_numbered(folder_location, 1, 2)
    objds("rm", folder_location["endpoint"], "--yes", status=1)
    objds("rm", config, "--yes")
    assert os.listdir(folder_location["endpoint"]) == []


@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("harm", [flip_a_byte, lambda config, key: config.store().delete([key])])
def test_a_damaged_dataset_is_removed(location, harm, version):
    config = save_numbered(location, 1, 2)
    save(config, [1])
    save(config, [2])
    harm(config, keys.commit_key(version))
    objds("rm", config, "--yes")
    assert stored_keys(config) == []


def test_a_removal_killed_at_any_step_leaves_all_or_nothing_and_can_be_finished(folder_location, tmp_path):
    original = save_numbered(folder_location, 2, 2)
    save(original, [2])
    for step in itertools.count():
        config = DataConfig.from_url(shutil.copytree(original.url, tmp_path / str(step)))
        if not crash_at(step, remove_dataset, config.store()):
            break
        with suppress(NotFoundError):
            assert read_numbers(config, index=True) == [0, 1, 2]
        if stored_keys(config):
            objds("rm", config, "--yes")
        assert not os.path.exists(config.url)
    assert step > 10


def test_an_overtaken_removal_spares_the_next_dataset_of_that_name(s3_location, proxy):
    config = save_numbered(s3_location, 2, 2)
    gate = proxy.block(method="DELETE", path="/shards/")
    with Child(remove_dataset, config.replace(endpoint=proxy.endpoint).store()) as slow:
        gate.wait()
        assert "being removed" in objds("verify", config, status=1).stderr
        assert "being removed" in objds("ls", config).stderr
        objds("rm", config, "--yes")
        save(config, [8])
        save(config, [9])
        gate.release()
        slow.result()
    assert read_numbers(config) == [8, 9]
