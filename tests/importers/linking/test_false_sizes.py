"""Linked chunks, indexes and redirects that are not what they say."""

import json
import struct
import tracemalloc
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

from objds import DataAttribute, DataConfig, Reader, link
from objds.errors import AccessError, IntegrityError
from objds.format.arrays import stored_arrays
from objds.format.digest import digest_of
from objds.format.links import filters
from objds.format.links.index import LinkIndex, _parse, encode_index
from objds.format.links.segments import Encoding, PinnedFile, Segment
from tests.support.linking import web_server, write_images
from tests.support.tampering import contents, shards_of

VALUES = np.random.default_rng(0).integers(0, 50, 4096).astype("int32")
FILTERS = {
    "gzip": {"compression": "gzip"},
    "fletcher32": {"fletcher32": True},
    "gzip+fletcher32": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "lzf": {"compression": "lzf"},
    "szip": {"compression": "szip"},
    "scaleoffset": {"scaleoffset": 0},
    "blosc": hdf5plugin.Blosc(),
    "blosc2": hdf5plugin.Blosc2(),
    "bzip2": hdf5plugin.BZip2(),
    "bitshuffle": hdf5plugin.Bitshuffle(),
    "bitshuffle+zstd": hdf5plugin.Bitshuffle(cname="zstd"),
    "bitshuffle alone": hdf5plugin.Bitshuffle(cname="none"),
    "lz4": hdf5plugin.LZ4(nbytes=4096),
    "zfp": hdf5plugin.Zfp(reversible=True),
    "zstd": hdf5plugin.Zstd(),
}


def chunk_of(values, options):
    """Its stored bytes, and its dataset's filters."""
    with h5py.File("chunk", "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("x", data=values, chunks=values.shape, **options)
        settings = dataset.id.get_create_plist()
        listed = map(settings.get_filter, range(settings.get_nfilters()))
        return dataset.id.read_direct_chunk((0,))[1], tuple((one[0], one[2]) for one in listed)


@pytest.mark.parametrize("name", FILTERS)
def test_a_chunk_of_another_size_is_refused(name):
    stored, pipeline = chunk_of(VALUES, FILTERS[name])
    assert bytes(filters.unfiltered(stored, pipeline, 0, VALUES.nbytes)) == VALUES.tobytes()
    for other in (VALUES[:1024], np.tile(VALUES, 2)):
        with pytest.raises(ValueError):
            filters.unfiltered(*chunk_of(other, FILTERS[name]), 0, VALUES.nbytes)
    for length in (1, 3, 30, len(stored) // 2):
        with pytest.raises(ValueError):
            filters.unfiltered(stored[:length], pipeline, 0, VALUES.nbytes)


@pytest.mark.parametrize("name", sorted(set(FILTERS) - {"fletcher32", "bitshuffle alone"}))
def test_a_large_chunk_that_is_said_to_be_small_is_not_inflated(name, monkeypatch):
    def run_filter(code, *rest):
        assert code == h5py.h5z.FILTER_FLETCHER32, "the filter got to allocate"
        return original(code, *rest)

    stored, pipeline = chunk_of(np.zeros(2**20, "int32"), FILTERS[name])
    original = filters.run_filter
    monkeypatch.setattr(filters, "run_filter", run_filter)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="inflate"):
            filters.unfiltered(stored, pipeline, 0, 1024)
        assert tracemalloc.get_traced_memory()[1] < 2**22  # bzip2 takes 3.6 MB of its own.
    finally:
        tracemalloc.stop()


def test_a_checksum_before_the_shuffle_as_netcdf_orders_them(tmp_path):
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((100,))
    settings.set_fletcher32()
    settings.set_shuffle()
    settings.set_deflate(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I64LE, space, settings))[...] = VALUES
    link(tmp_path / "a.h5", config := DataConfig(tmp_path, dataset_name="d"), workers=1)
    assert np.array_equal(Reader(config, index=True)[:]["x"], VALUES)


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize(
    ("count", "cause"), [(1024, "4,096 bytes, not its stated 16,384"), (2**18, "far more bytes")]
)
def test_a_reader_names_the_false_chunk(tmp_path, index, count, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", VALUES.shape, "int32", chunks=VALUES.shape, compression="lzf")
        dataset.id.write_direct_chunk((0,), chunk_of(np.resize(VALUES, count), FILTERS["lzf"])[0])
    link(tmp_path / "a.h5", config := DataConfig(tmp_path, dataset_name="d"), workers=1)
    with pytest.raises(IntegrityError, match=rf"a\.h5.*{cause}"):
        Reader(config, index=index)[:]


def test_a_small_index_that_would_take_much_memory_is_refused(tmp_path):
    write_images(tmp_path / "a.h5")
    link(tmp_path / "a.h5", config := DataConfig(tmp_path, dataset_name="d"), workers=1)
    [shard], arrays = shards_of(config), stored_arrays(Reader(config).attributes)
    table = contents(config, shard.key)[shard.table_offset :]
    magic, count, _, packed_size, chunks = struct.unpack_from("<8s4Q", table)
    packed, start = zlib.compress(text := json.dumps([[]] * 2**20).encode()), 40 + 8 * count
    header = struct.pack("<8s4Q", magic, count, len(text), len(packed), chunks)
    table = header + table[40:start] + packed + table[start + packed_size :]
    with pytest.raises(IntegrityError, match="far more"):
        LinkIndex(table, shard._replace(table_digest=digest_of([table])), arrays, "")


def test_the_most_regular_index_is_within_the_limit(monkeypatch):
    monkeypatch.setattr("objds.format.links.index._FREE_VALUES", 0)
    shape, unwritten = (1,) * 5, np.zeros((1, 1, 1, 1, 1, 4), "u8")
    encoding = Encoding(shape, (), False, 1, 0, np.dtype("u1"), (), (1, 0, 2, 3, 4))
    logs = [
        Segment(PinnedFile("/a", 9, ""), "x", encoding, (n, 0, 0, 0, 0), shape, unwritten)
        for n in range(9000)
    ]
    raw = encode_index(stored_arrays((DataAttribute("x", "uint8", ()),)), [logs])
    assert len(_parse(memoryview(raw), 1)[0][0]) == 9000


@pytest.mark.parametrize("target", ["/private", "/ok/%2e%2e/private", "/ok/../private", "/ok-not"])
def test_a_redirect_stays_below_the_allowed_prefix(tmp_path, target):
    for folder in ("ok", "private/ok"):
        values = write_images(tmp_path / "web" / folder / "a.h5")
    with web_server(tmp_path / "web") as server:
        link(f"{server.url}/ok/a.h5", config := DataConfig(tmp_path, dataset_name="d"), workers=1)
        server.redirect, server.redirected = server.url + target, "/ok/a.h5"
        server.paths.clear()
        with pytest.raises(AccessError, match="redirects to"):
            Reader(config, allow_sources=f"{server.url}/ok", index=True)[0]
        assert set(server.paths) == {"/ok/a.h5"}
        if target == "/private":
            allowed = [f"{server.url}/ok", f"{server.url}/private/ok"]
            assert np.array_equal(Reader(config, allow_sources=allowed)[:]["image"], values["image"])
