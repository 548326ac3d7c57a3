"""Megatron's token files and .npy files, imported and linked."""

import numpy as np
import pytest

from objds import DataConfig, Packed, Reader, StorageConfig, import_data, link
from objds.errors import DataError, IntegrityError
from tests.importers.helpers import assert_same, noted
from tests.support.linking import upload
from tests.support.megatron import write_corpus


@pytest.fixture
def config(tmp_path):
    return DataConfig(tmp_path, dataset_name="d", max_object_size=40_000)


@pytest.fixture(params=[import_data, link])
def check(request, config):
    def run(sources, expected, **options):
        more = {"workers": 1} if request.param is link else {}
        report = request.param(sources, config, refresh=True, **options, **more)
        order = np.random.default_rng(0).permutation(report.rows)
        for index in (False, True):
            with Reader(config, index=index) as reader:
                assert_same(reader[:], expected)
                assert_same(
                    reader[order],
                    {
                        name: all[order] if isinstance(all, np.ndarray) else [all[at] for at in order]
                        for name, all in expected.items()
                    },
                )
        assert not report.skipped
        return report

    return run


def sequences(count, dtype="uint16", seed=0):
    generator = np.random.default_rng(seed)
    return [
        generator.integers(0, 50_000, size).astype(dtype)
        for size in generator.choice([0, 1, 300, 40_000], count)
    ]


def test_each_sequence_is_a_row(tmp_path, check):
    first, second = sequences(20), sequences(9, "int32", 1)
    index = write_corpus(tmp_path / "in/a", [[one] for one in first])
    for sources in (tmp_path / "in", index, index.with_suffix(".bin"), sorted(index.parent.iterdir())):
        assert not noted(check(sources, {"tokens": first}), "copied")
    write_corpus(tmp_path / "in/b", [[one] for one in second], "int32")
    write_corpus(tmp_path / "in/c", [])
    assert not noted(
        check(tmp_path / "in", {"tokens": [one.astype("int32") for one in first + second]}), "copied"
    )


def test_sentences_and_modes(tmp_path, check):
    index = write_corpus(tmp_path / "a", [[[1], [2, 3]], [], [[4]]], modes=[0, 1, 0])
    tokens = [np.uint16(one) for one in ([1], [2, 3], [4])]
    check(index, {"tokens": tokens, "document": np.array([0, 0, 2]), "mode": np.int8([0, 1, 0])})


@pytest.mark.parametrize("add", [import_data, link])
def test_files_that_disagree_are_refused(tmp_path, config, add):
    index = write_corpus(tmp_path / "in/a", [[[1, 2]], [[3]]])
    whole, tokens = index.read_bytes(), index.with_suffix(".bin")
    for path, damaged, cause in [
        (index, whole[:-1], "Can't read .*a.idx"),
        (index, whole[:20], "Can't read .*a.idx"),
        (index, whole[:17] + b"\x63" + whole[18:], "unknown type"),
        (index, whole[:34] + b"\x01" + whole[35:], "don't add up"),
        (index, whole[:25] + b"\x7f" + whole[26:], "its size is not"),
        (tokens, b"\0" * 4, "don't add up"),
        (tokens, b"\0" * 8, "don't add up"),
    ]:
        index.write_bytes(whole), path.write_bytes(damaged)
        with pytest.raises(DataError, match=cause):
            add(index, config)
    with pytest.raises(DataError, match="--type"):
        add(write_corpus(tmp_path / "in/a", [[[300]]]), config, types={"tokens": "uint8"})
    tokens.unlink()
    with pytest.raises(DataError, match=r"a.bin, which is missing"):
        add(index, config)


def test_linked_tokens_pack_as_imported_ones_and_are_checked(tmp_path, s3_location):
    linked, imported = (DataConfig(**s3_location, dataset_name=name, max_object_size=10**5) for name in "ab")
    index, bucket = (
        write_corpus(tmp_path / "a", [[one] for one in sequences(30)]),
        StorageConfig(**s3_location),
    )
    bucket = bucket.replace(prefix=f"{bucket.prefix}/in".strip("/"))
    upload(index, bucket), upload(tokens := index.with_suffix(".bin"), bucket)
    link(bucket, linked), import_data(bucket, imported)
    assert_same(*(Packed(Reader(one, index=True), "tokens", 512)[:] for one in (linked, imported)))
    tokens.write_bytes(tokens.read_bytes()[::-1]), upload(tokens, bucket)
    with pytest.raises(IntegrityError, match=r"a.bin has changed"):
        Reader(linked, index=True)[:]


def test_npy_files(tmp_path, check):
    generator, folder = np.random.default_rng(0), tmp_path / "in"
    folder.mkdir()
    records = np.zeros(
        50,
        np.dtype(
            [("a", "u1"), ("in", [("b", ">f4", (2,))]), ("u", "U2"), ("l", [("c", "i2")], (2,))], align=True
        ),
    )
    records["a"], records["in"]["b"], records["u"] = np.arange(50), generator.random((50, 2)), "é"
    records["l"]["c"] = np.arange(100).reshape(50, 2)
    arrays = {
        "wide": generator.random((50, 20, 30)).astype(">f4"),
        "fortran": np.asfortranarray(generator.integers(0, 99, (50, 3, 400))),
        "flag": generator.random(50) < 0.5,
        "time": np.arange(50).astype("M8[s]"),
    }
    for name, values in {**arrays, "r": records}.items():
        np.save(folder / f"{name}_0.npy", values[:20].copy("A" if name != "fortran" else "F"))
        np.save(folder / f"{name}_1.npy", values[20:].copy("A" if name != "fortran" else "F"))
    fields = {
        "r/a": records["a"],
        "r/in/b": records["in"]["b"],
        "r/u": ["é"] * 50,
        "r/l/c": records["l"]["c"],
    }
    report = check(folder, {**arrays, "time": np.arange(50), **fields})
    assert {note.split("'")[1] for note in report.notes if "are copied" in note} <= {"r/u", "r/l/c"}
