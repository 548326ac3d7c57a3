"""The operations that the sweep covers. To add one, subclass `Operation` and name it in `OPERATIONS`."""

import io

import h5py

from objds import DataEditor, Reader, compact, link, tag
from objds import map as map_rows
from objds.errors import ConflictError, NotFoundError
from objds.format.history import History
from objds.maintain.copy import copy_dataset
from objds.maintain.gc import collect_garbage, find_garbage
from objds.maintain.remove import remove_dataset
from objds.maintain.verify import verify_dataset
from tests.faults import checkpoints
from tests.faults.sweep import Operation, rows_of, versions_of, write
from tests.support.command import leave_orphans, numbered_rows, read_numbers, stored_keys
from tests.support.numbered import payload


class Append(Operation):
    refresh = False

    def run(self, scene):
        write(scene.data, "10-14", refresh=self.refresh)

    def finished(self, scene, result):
        scene.acknowledged["data"]["10-14"] = None


class FirstWrite(Append):
    def prepare(self, scene):
        pass


class Refresh(Append):
    refresh = True


class RacingAppends(Append):
    """It loses the race for its commit, whether or not a fault strikes."""

    def arrange(self, scene, proxy):
        proxy.hook(lambda _: scene.another_writer_publishes("data"), method="PUT", path="/commits/")


class Gc(Operation):
    def prepare(self, scene):
        write(scene.data, "0-2")
        write(scene.data, "2-6", refresh=True)
        leave_orphans(scene.data, range(90, 93))

    def run(self, scene):
        collect_garbage(scene.data.store(), min_age=0, keep_versions=1)

    def finished(self, scene, result):
        garbage = find_garbage(scene.data.store(), min_age=0)
        assert not [one for one in garbage.orphans + garbage.outdated if one.key.startswith("shards")]
        assert scene.data.history().retired_before >= 2


class Rm(Operation):
    writes_between = 3  # So that a new dataset reaches the number of the commit that ended the old one.

    def prepare(self, scene):
        write(scene.data, "0-2")
        write(scene.data, "2-4")

    def run(self, scene):
        remove_dataset(scene.data.store())

    def finished(self, scene, result):
        removed = scene.acknowledged["data"]["0-2"]
        kept = {write_id: one for write_id, one in scene.acknowledged["data"].items() if one != removed}
        scene.acknowledged["data"] = kept
        assert list(History(scene.data.store()).update().write_ids) == list(kept)
        assert len(stored_keys(scene.data, "shards")) == len(kept)

    def killed(self, scene):
        try:
            unfinished = "0-2" in History(scene.data.store()).update().write_ids
        except NotFoundError as error:
            assert "being removed" in str(error)
            self.run(scene)
        else:
            if unfinished:
                scene.check()
                self.run(scene)
        self.finished(scene, None)


class Cp(Operation):
    """A writer at the destination makes it another dataset."""

    contested = "copy"
    may_raise = (ConflictError,)

    def prepare(self, scene):
        write(scene.data, "0-2")
        write(scene.data, "2-4")

    def run(self, scene):
        copy_dataset(scene.data, scene.copy)

    def finished(self, scene, result):
        scene.acknowledged["copy"] |= dict.fromkeys(["0-2", "2-4"])


class CpUpdate(Cp):
    contested = "data"
    may_raise = ()

    def prepare(self, scene):
        write(scene.data, "0-2")
        copy_dataset(scene.data, scene.copy)
        write(scene.data, "2-4")


class ColdRead(Operation):
    index = False

    def prepare(self, scene):
        write(scene.data, "0-2")
        write(scene.data, "2-4")

    def run(self, scene):
        return read_numbers(scene.data, index=self.index, cache_folder_path=scene.cache)

    def finished(self, scene, result):
        assert result in versions_of(scene.data.history())[2:]


class IndexedRead(ColdRead):
    index = True


class PlannedRead(ColdRead):
    """A planner fetches parts of shards, and in the cache the copies then become whole."""

    def run(self, scene):
        with Reader(scene.data, index=self.index, cache_folder_path=scene.cache) as reader:
            with reader.select([0, 3]).batches(2, "ordered") as stream:
                batch, _ = next(stream)
            assert batch["number"].tolist() == [0, 3]
            assert (batch["payload"] == payload([0, 3], 8)).all()
            if not self.index:
                reader.prefetch()
            return reader[:]["number"].tolist()


class PlannedIndexedRead(PlannedRead):
    index = True


class Verify(ColdRead):
    def run(self, scene):
        return verify_dataset(scene.data.store())

    def finished(self, scene, result):
        assert result.faults == [] and result.commits >= 2


def put_source(scene, write_id):
    """Beside the datasets, and not in `prepare`, since an index names the place of its sources."""
    with h5py.File(memory := io.BytesIO(), "w") as file:
        rows = numbered_rows(rows_of(write_id))
        file["number"] = rows["number"]
        file.create_dataset("payload", data=rows["payload"], chunks=(2, 8), compression="gzip")
    scene.data.root_store().put("source.h5", [memory.getvalue()])


def link_source(scene, write_id):
    link(scene.data.root_store().url("source.h5"), scene.data, write_id=write_id, workers=1)


class Link(Append):
    def arrange(self, scene, proxy):
        put_source(scene, "10-14")

    def run(self, scene):
        link_source(scene, "10-14")

    def withstands(self, fault, point):
        """Chunks are read once, so a bit that changes then makes a chunk unreadable: see test_datasets.py."""
        return fault != "flip" or "source.h5" not in point.request or "bytes=0-" in point.request


class LinkedRead(ColdRead):
    def prepare(self, scene):
        write(scene.data, "0-2")

    def arrange(self, scene, proxy):
        put_source(scene, "2-6")
        link_source(scene, "2-6")


def update_and_delete(scene):
    with DataEditor(scene.data, write_id="delete 1-2") as edit:
        edit.update(4, {"payload": numbered_rows([4])["payload"][0]})
        edit.delete([1])


class Edit(Operation):
    """An update that mends row 4, and a delete. They merge with the second writer's append."""

    def prepare(self, scene):
        write(scene.data.replace(max_object_size=128), "0-6")
        with DataEditor(scene.data, write_id="spoil") as edit:
            edit.update(4, {"payload": [0] * 8})

    def run(self, scene):
        update_and_delete(scene)

    def finished(self, scene, result):
        scene.acknowledged["data"]["delete 1-2"] = None

    def killed(self, scene):
        """Row 4 may still be spoilt, so the scene can't be checked first."""
        self.finished(scene, self.run(scene))


class AddColumn(Operation):
    """Makes the payload anew, so that the second writer's rows still fit afterwards."""

    may_raise = (ConflictError,)

    def run(self, scene):
        with DataEditor(scene.data, write_id="column") as edit:
            edit.drop_column("payload")
            edit.add_column(
                ("payload", "uint8", (8,)),
                lambda batch: numbered_rows(batch["number"])["payload"],
                columns=["number"],
                workers=1,
            )

    def finished(self, scene, result):
        scene.acknowledged["data"]["column"] = None


class Compact(Operation):
    def prepare(self, scene):
        Edit().prepare(scene)
        update_and_delete(scene)

    def run(self, scene):
        compact(scene.data, write_id="compact")

    def finished(self, scene, result):
        scene.acknowledged["data"]["compact"] = None


class EditedRead(Compact):
    def run(self, scene):
        return read_numbers(scene.data, cache_folder_path=scene.cache)

    def finished(self, scene, result):
        assert result in versions_of(scene.data.history())[3:]


class Tag(Operation):
    def run(self, scene):
        tag(scene.data, "v1", 1)

    def finished(self, scene, result):
        assert read_numbers(scene.data, version="v1", index=True) == [0, 1]


class Map(Operation):
    def run(self, scene):
        with Reader(scene.data, version=1, index=True) as reader:
            map_rows(lambda batch: batch, reader, scene.copy, write_id="0-2", workers=1)

    def finished(self, scene, result):
        scene.acknowledged["copy"]["0-2"] = None


OPERATIONS = {
    "first_write": FirstWrite(),
    "append": Append(),
    "refresh": Refresh(),
    "racing_appends": RacingAppends(),
    "gc": Gc(),
    "rm": Rm(),
    "cp_new": Cp(),
    "cp_update": CpUpdate(),
    "cold_read": ColdRead(),
    "indexed_read": IndexedRead(),
    "planned_read": PlannedRead(),
    "planned_indexed_read": PlannedIndexedRead(),
    "verify": Verify(),
    "link": Link(),
    "linked_read": LinkedRead(),
    "first_checkpoint": checkpoints.FirstSave(),
    "checkpoint_save": checkpoints.Save(),
    "checkpoint_load": checkpoints.Load(),
    "edit": Edit(),
    "add_column": AddColumn(),
    "compact": Compact(),
    "edited_read": EditedRead(),
    "tag": Tag(),
    "map": Map(),
}
