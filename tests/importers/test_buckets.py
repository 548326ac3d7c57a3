"""Sources in a bucket."""

import gzip
import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from objds import DataConfig, StorageConfig, import_data
from objds.cli import main
from objds.errors import DataError, NotFoundError
from objds.importers.copying.rows import RowCopy
from objds.importers.files import ranged_file
from tests.importers.helpers import encoded_image, values_of, write_hdf5, write_tar

WRITERS = {
    "h5": lambda path, rows: write_hdf5(path, {"cls": rows}, compression="gzip"),
    "npz": lambda path, rows: np.savez_compressed(path, cls=rows),
    "npy": np.save,
    "parquet": lambda path, rows: pq.write_table(pa.table({"cls": rows}), path),
    "arrow": lambda path, rows: pyarrow.feather.write_feather(pa.table({"cls": rows}), path),
    "csv": lambda path, rows: path.write_text("\n".join(map(str, ["cls", *rows]))),
    "jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress("\n".join(json.dumps({"cls": n}) for n in rows).encode())
    ),
    "tar": lambda path, rows: write_tar(path, [(f"{n}.cls", b"%d" % n) for n in rows]),
}


@pytest.fixture
def upload(s3_location, tmp_path):
    store = StorageConfig(**s3_location).root_store()
    store.prepare()

    def run(folder):
        for path in filter(Path.is_file, folder.rglob("*")):
            store.put(path.relative_to(tmp_path).as_posix(), [path.read_bytes()])
        return store.url(folder.name)

    run.store = store
    return run


@pytest.fixture
def remote(s3_location):
    config = DataConfig(**s3_location, dataset_name="imported")

    def run(sources, **options):
        import_data(sources, config, refresh=True, **options)
        return values_of(config)

    return run


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_by_url_prefix_and_glob(tmp_path, upload, remote, ending, monkeypatch):
    (folder := tmp_path / "in é" / "deep").mkdir(parents=True)
    for number in (2, 10):
        WRITERS[ending](folder / f"cls_{number}.{ending}", [number, number + 1])
    url = upload(folder.parent)
    assert next(iter(remote(Path(url) / "deep" / f"cls_2.{ending}").values())) == [2, 3]
    for source in (url, f"{url}/deep/cls_", f"{url}/**/cls_[0-9]*.{ending}"):
        assert remote(source)["cls"] == [2, 3, 10, 11]
    # The store's own error comes through the format's library.
    run, key = RowCopy.run, f"in é/deep/cls_2.{ending}"
    monkeypatch.setattr(RowCopy, "run", lambda *given: (upload.store.delete([key]), run(*given)))
    with pytest.raises(NotFoundError, match="cls_2"):
        remote(url)


@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["azure", "gcs"])
def test_sources_on_other_clouds(request, tmp_path, cloud, config):
    place = request.getfixturevalue(f"{cloud}_location")
    (store := StorageConfig(**place).root_store()).prepare()
    for ending, save in WRITERS.items():
        save(path := tmp_path / f"cls.{ending}", [1, 2])
        store.put(f"in é/{ending}/{path.name}", [path.read_bytes()])
        source = StorageConfig(**place).beside(store.url(f"in é/{ending}"))
        import_data(source, config, refresh=True)
        assert values_of(config)["cls"] == [1, 2]
    for name in ("train/cat/a.png", "train/dog/a.png", "val/dog/a.png"):
        store.put(f"photos/{name}", [encoded_image(1)])
    beside = DataConfig(**place, dataset_name="imported")
    import_data(store.url("photos/val"), beside)
    assert values_of(beside)["label"] == [1]
    import_data(store.url("in*/**/*.parquet"), beside, refresh=True)
    assert values_of(beside) == {"cls": [1, 2]}
    with pytest.raises(NotFoundError, match="does not exist"):
        import_data(store.url("typo.h5"), beside)


def test_class_folders_by_the_command(tmp_path, write, upload, minio, monkeypatch, config):
    for shade, name in enumerate(["train/cat/a.png", "train/dog/a.png", "val/dog/a.png"]):
        write(f"in/{name}", encoded_image(shade))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    result = CliRunner().invoke(
        main, ["import", f"{upload(tmp_path / 'in')}/val/", config.url, "--endpoint", minio.url]
    )
    assert result.exit_code == 0, result.output
    assert values_of(config) == {"image": [[[[2, 0, 0]] * 3] * 2], "label": [1]}


def test_only_the_wanted_parts_are_fetched(tmp_path, upload, proxy, config, monkeypatch):
    data = {"wanted": np.arange(8), "other": np.zeros((8, 2**20), "uint8")}
    upload(write_hdf5(tmp_path / "in" / "a.h5", data).parent)
    source = StorageConfig(**proxy.location)
    source = source.replace(prefix=f"{source.prefix}/in/a.h5")
    store_type, fetched = type(upload.store), []
    get_ranges = store_type.get_ranges
    monkeypatch.setattr(
        store_type, "get_ranges", lambda self, ranges: fetched.extend(ranges) or get_ranges(self, ranges)
    )
    import_data(source, config, select="wanted")
    assert values_of(config) == {"wanted": list(range(8))}
    assert 0 < sum(wanted.length for wanted in fetched) < 2**20


def test_a_ranged_file_reads_like_a_file(upload, monkeypatch):
    monkeypatch.setattr(ranged_file, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(ranged_file, "_KEPT_BLOCKS", 8)
    random = np.random.default_rng(0)
    upload.store.put("bytes", [data := random.bytes(1000)])
    ours, theirs = ranged_file.RangedFile(upload.store, "bytes", len(data)), io.BytesIO(data)
    for jumps, position, size in random.integers(0, (2, 1050, 300), (100, 3)).tolist():
        if jumps:
            assert ours.seek(position) == theirs.seek(position)
        assert ours.read(size) == theirs.read(size)


def test_what_cant_be_read_from_a_bucket(tmp_path, upload, remote, monkeypatch):
    with h5py.File(write_hdf5(tmp_path / "in" / "a.h5", {"x": [1]}), "a") as file:
        file["link"] = h5py.ExternalLink("b.h5", "x")
        file["soft"] = h5py.SoftLink("/link")
    url = upload(tmp_path / "in")
    for name in ("link", "soft"):
        with pytest.raises(DataError, match=f"'{name}' .*(only on disk|does not exist)"):
            remote(url, select=name)
    for source in (f"{url}/typo.h5", f"{url}/*.npy", url[:-1]):
        with pytest.raises(NotFoundError, match="does not exist"):
            remote(source)
    run = RowCopy.run
    monkeypatch.setattr(RowCopy, "run", lambda *given: (run(*given), upload.store.put("in/a.h5", [b"new"])))
    with pytest.raises(DataError, match=r"a\.h5 changed during the import"):
        remote(url, select="x")
