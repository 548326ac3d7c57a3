"""A linked dataset is an ordinary one, and never gives a wrong row."""

import json
import random
import re
import zlib

import h5py
import numpy as np
import pytest
import torch

from objds import DataConfig, DataSaver, Reader, link
from objds.errors import DataError, FormatError, IntegrityError, UnavailableError
from objds.format import commit
from objds.format.arrays import stored_arrays
from objds.format.digest import digest_of
from objds.format.layout import Linked
from objds.format.links.chunks import ChunkReader
from objds.format.snapshot import snapshot_of
from objds.torch import DataLoader, Dataset, Mix
from tests.importers.helpers import assert_same
from tests.support.command import flip_a_byte, objds, objds_json, stored_keys
from tests.support.linking import fail_after_shards, upload, write_images
from tests.support.released import released
from tests.support.retries import giving_up_soon


@pytest.fixture
def config(location):
    return DataConfig(**location, dataset_name="linked", max_object_size=136 * 8)


@pytest.fixture
def local(folder_location):
    return DataConfig(**folder_location, dataset_name="linked", max_object_size=136 * 8)


def linked_images(tmp_path, config, rows=60, **options):
    values = write_images(tmp_path / "a.h5", rows)
    link(url := upload(tmp_path / "a.h5", config), config, **options)
    return values, url


def rows_of(config, **options):
    with Reader(config, **options) as reader:
        return reader[:]


@pytest.mark.filterwarnings("ignore:cache_limit is .* too small", "ignore:The cache has no room")
def test_loaders_resume_within_a_cache_limit(tmp_path, config):
    values, _ = linked_images(tmp_path, config, 200)
    with Dataset(config, cache_limit=16_000, as_dict=True) as dataset:
        first, second = (DataLoader(dataset, batch_size=10, shuffle=True, seed=1, lanes=2) for _ in range(2))
        steps = iter(first)
        batches = [next(steps) for _ in range(6)]
        second.load_state_dict(first.state_dict())
        batches += list(second)
        batches += list(torch.utils.data.DataLoader(dataset, batch_size=50, num_workers=1))
    numbers = torch.cat([batch["number"] for batch in batches]).numpy()
    assert sorted(numbers[:200]) == numbers[200:].tolist() == list(range(200)) != numbers[:200].tolist()
    assert (torch.cat([batch["image"] for batch in batches]).numpy() == values["image"][numbers]).all()


@pytest.mark.parametrize("index", [False, True])
def test_a_mix_with_a_saved_dataset_resumes(tmp_path, config, index):
    values, _ = linked_images(tmp_path, config)
    more = write_images(tmp_path / "b.h5", 20, first=60)
    saved = config.replace(
        dataset_name="saved", attributes=[("image", "int16", (8, 8)), ("number", "int64", ())]
    )
    with DataSaver(saved) as saver:
        saver(more)
    with Dataset(config, index=index) as ours, Dataset(saved) as theirs:
        mix = Mix({"linked": ours, "saved": theirs}, {"linked": 3, "saved": 2}, 100)
        first, second = (DataLoader(mix, 10, shuffle=True) for _ in range(2))
        steps = iter(first)
        batches = [next(steps) for _ in range(3)]
        second.load_state_dict(first.state_dict())
        images, numbers = (torch.cat(column).numpy() for column in zip(*batches, *second, strict=True))
    assert np.bincount(numbers).tolist() == [1] * 60 + [2] * 20
    assert (images == np.concatenate([values["image"], more["image"]])[numbers]).all()


def test_appends_export_copies_and_removal(tmp_path, config):
    values, url = linked_images(tmp_path, config)
    with DataSaver(config) as saver:
        saver({name: column[:5] for name, column in values.items()})
    assert "Appended 60 rows" in objds("link", url, config, "--again").output
    expected = {name: np.concatenate([column, column[:5], column]) for name, column in values.items()}
    assert_same(rows_of(config, index=True), expected)
    assert objds_json("verify", config)["ok"] and "checked" in objds("info", config).output
    objds("export", config, tmp_path / "out.npz")
    assert_same({name: np.load(tmp_path / "out.npz")[name] for name in expected}, expected)
    copy, whole = (
        config.replace(dataset_name="copy"),
        DataConfig(tmp_path / "elsewhere", dataset_name="whole"),
    )
    objds("cp", config, copy)
    assert_same(rows_of(copy), expected)
    assert objds_json("cp", config, whole, "--materialize")["commits"] == 1
    assert objds_json("cp", config, whole, "--materialize")["commits"] == 0
    objds("link", url, config, "--refresh")
    objds("gc", config, "--keep-versions", "1", "--older-than", "0", "--yes")
    assert len(stored_keys(config, "shards")) == 1 and len(rows_of(config)["number"]) == 60
    objds("rm", config, "--yes")
    assert config.root_store().get("sources/a.h5", 2**20) == (tmp_path / "a.h5").read_bytes()
    config.root_store().delete(["sources/a.h5"])
    assert_same(rows_of(whole), expected)
    assert objds_json("verify", whole)["ok"] and not whole.history().commits[0].change.reader_features


@pytest.mark.parametrize("quick", [False, True])
def test_a_source_that_changed_or_went_is_named(tmp_path, config, quick):
    write_images(path := tmp_path / "a.h5", chunks=(4, 8, 8))
    link(url := upload(path, config), config, quick=quick)
    assert ("unchecked" in objds("info", config).output) == quick
    assert len(rows_of(config)["number"]) == len(rows_of(config, index=True)["number"]) == 60
    with h5py.File(path, "a") as file:
        file["image"][30, 0, 0] += 1
    upload(path, config)
    for cause in ("has changed", "is missing"):
        for index in (False, True):
            with pytest.raises(IntegrityError, match=cause) as caught:
                rows_of(config, index=index)
            assert url in str(caught.value)
        assert url in objds("verify", config, status=1).output
        config.root_store().delete(["sources/a.h5"])


def test_a_kept_copy_opens_offline_and_its_damage_is_found(tmp_path, s3_location):
    config, cache = DataConfig(**s3_location, dataset_name="d"), tmp_path / "cache"
    values, _ = linked_images(tmp_path, config)
    with Reader(config, clear=False, cache_folder_path=cache) as reader:
        reader.prefetch()
    assert_same(rows_of(config, clear=False, cache_folder_path=cache, offline=True), values)
    (kept,) = (path for path in cache.rglob("*.values") if path.stat().st_size)
    kept.write_bytes(b"\xff" + kept.read_bytes()[1:])
    assert_same(rows_of(config, cache_folder_path=cache), values)
    flip_a_byte(config, *stored_keys(config, "shards"))
    with pytest.raises(IntegrityError, match=r"\.link is damaged"):
        rows_of(config, index=True)


@pytest.mark.slow
def test_quick_reads_only_metadata_and_the_index_is_small(tmp_path, proxy):
    config = DataConfig(**proxy.location, dataset_name="d")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        values = np.random.default_rng(0).integers(0, 4, (64, 2**18), "uint8")
        file.create_dataset("x", data=values, chunks=(1, 2**18))
        file.create_dataset("y", data=values, chunks=(1, 2**14), compression="gzip", compression_opts=1)
    url, size, asked = upload(path, config), path.stat().st_size, []
    proxy.hook(asked.append, method="GET", path="a.h5", times=None)
    for quick, shares in ((True, (0, 0.1)), (False, (0.95, 1.1))):
        asked.clear()
        link(url, config, quick=quick, refresh=True)
        assert shares[0] < sum(request.received for request in asked) / size < shares[1]
    assert objds_json("info", config)["size"] < 0.003 * (size - values.size)


@pytest.mark.slow
def test_an_interrupted_link_goes_on_and_a_changing_source_is_refused(tmp_path, proxy):
    config = DataConfig(**proxy.location, dataset_name="d", max_object_size=136 * 8)
    values = write_images(tmp_path / "a.h5", 96)
    url = upload(tmp_path / "a.h5", config)
    stored, recover = fail_after_shards(proxy, 8)
    with giving_up_soon(), pytest.raises(UnavailableError):
        link(url, config, workers=1)
    recover()
    link(url, config, engine="spawn", workers=1)
    assert len(stored) == len(stored_keys(config, "shards")) == 12
    assert_same(rows_of(config), values)
    write_images(tmp_path / "b.h5", 96, first=1)
    proxy.hook(lambda _: upload(tmp_path / "b.h5", config, "a.h5"), method="PUT", path="/shards/")
    with pytest.raises((DataError, IntegrityError), match=r"a\.h5"):
        link(url, config, workers=1, again=True)
    assert config.history().version == 1


def test_a_bit_that_changes_while_linking_gives_no_wrong_row(tmp_path, proxy):
    config, values = (
        DataConfig(**proxy.location, dataset_name="d"),
        write_images(tmp_path / "a.h5", chunks=(4, 8, 8)),
    )
    url, data = upload(tmp_path / "a.h5", config), (tmp_path / "a.h5").read_bytes()
    with h5py.File(tmp_path / "a.h5") as file:
        address = data.index(file["image"].id.get_chunk_info(3).byte_offset.to_bytes(8, "little"))
    assert proxy.flip(address, method="GET", path="a.h5", skip=1) and link(url, config, workers=1)
    assert_same(rows_of(config), values)

    def flip_a_chunk(request):
        if not request.headers["range"].startswith("bytes=0-"):
            request.flip(0)

    proxy.hook(flip_a_chunk, method="GET", path="a.h5", times=None)
    link(url, config, workers=1, refresh=True)
    proxy.heal()
    with pytest.raises(IntegrityError, match=url):
        rows_of(config)


@pytest.mark.slow
def test_ranks_on_two_nodes_each_fetch_their_own_chunks(tmp_path, s3_location, monkeypatch):
    config, seen = DataConfig(**s3_location, dataset_name="d", max_object_size="256kB"), []
    images = np.random.default_rng(0).integers(256, size=(2048, 4096), dtype="uint8")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("image", data=images, chunks=(16, 4096), compression="gzip")
    link(upload(tmp_path / "a.h5", config), config)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    for rank in range(2):
        with Dataset(config, cache_folder_path=tmp_path / f"node{rank}", with_index=True) as dataset:
            for image, rows in DataLoader(dataset, 8, shuffle=True, rank=rank, world_size=2):
                assert np.array_equal(image.numpy(), images[rows.numpy()])
                seen += rows.tolist()
            assert 0.4 < dataset.stats["bytes_downloaded"] / images.nbytes < 0.7
    assert sorted(seen) == list(range(2048))


def test_sources_inside_the_datasets_folder_outlast_it(tmp_path):
    config = DataConfig(tmp_path, dataset_name="d")
    paths = [tmp_path / "d" / name for name in ("a.h5", "raw/b.h5")]
    for path in paths:
        write_images(path)
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    link(paths, config)
    link(paths[0], config, refresh=True)
    objds("gc", config, "--keep-versions", "1", "--older-than", "0", "--yes")
    objds("rm", config, "--yes")
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before


def test_an_index_is_refused_or_gives_rows_of_the_right_size(tmp_path, local):
    linked_images(tmp_path, local)
    snapshot, draw, outcomes = snapshot_of(local.history()), random.Random(0), set()
    shard, arrays = snapshot.shards[0], stored_arrays(snapshot.schema)
    raw = local.store().get(shard.key, 2**20)
    packed = int.from_bytes(raw[24:32], "little")
    text = zlib.decompress(raw[56 : 56 + packed]).decode()
    for _ in range(400):
        number = draw.choice(list(re.finditer(r'(?<=[\[,:])(\d+|"[^"]*"|null|false)(?=[\],}])', text)))
        other = draw.choice([0, 1, 3, -1, 2**40, 2**70, None, "|O", "<f2", "/etc/hostname", [], [[]]])
        changed = (text[: number.start()] + json.dumps(other) + text[number.end() :]).encode()
        again = zlib.compress(changed)
        table = (
            raw[:16]
            + np.array([len(changed), len(again)], "<u8").tobytes()
            + raw[32:56]
            + again
            + raw[56 + packed :]
        )
        try:
            index = Linked(shard._replace(table_digest=digest_of([table])), arrays, "shard").table(table)
            assert sum(map(len, Linked.values(index, ChunkReader(local.store(), local.sources())))) == 8 * 136
            outcomes.add("read")
        except (IntegrityError, PermissionError, DataError, FormatError):
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_releases_without_the_feature_refuse_it(tmp_path, local, monkeypatch):
    linked_images(tmp_path, local)
    assert json.loads(local.history().commits[0].raw)["reader_features"] == ["links"]
    monkeypatch.setattr(commit, "READER_FEATURES", frozenset())
    with pytest.raises(FormatError, match="links"):
        Reader(local)


@pytest.mark.slow
def test_the_last_release_refuses_it(tmp_path, local):
    run = released(tmp_path)
    linked_images(tmp_path, local)
    for words in (["head"], ["gc", "--older-than", "0", "--yes"]):
        ended = run("-m", "objds", *words, local.url)
        assert ended.returncode and "needs the features ['links']" in ended.stderr
