"""Files and stores that anndata writes, imported and linked, against what it reads."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from objds import Reader, import_data, link
from objds.errors import DataError
from objds.maintain.verify import verify_dataset
from tests.importers.helpers import noted
from tests.importers.netcdf_files import both_ways

pytestmark = [pytest.mark.usefixtures("small_batches"), pytest.mark.filterwarnings("ignore::UserWarning")]

WRITERS = {
    "plain": lambda data, path: data.write_h5ad(path),
    "gzip": lambda data, path: data.write_h5ad(path, compression="gzip"),
    "zarr": lambda data, path: data.write_zarr(path),
}


@pytest.fixture
def config(config, tmp_path):
    return config.replace(allow_sources=[tmp_path], max_object_size=600)


def cells(genes="abcdef", types=("B", "T", "B", "NK"), seed=0, kind=sparse.csr_matrix, dtype="float32"):
    random, rows = np.random.default_rng(seed), 5 * len(types)
    counts = (random.integers(1, 9, (rows, len(genes))) * (random.random((rows, len(genes))) < 0.4)).astype(
        dtype
    )
    counts[3] = 0
    obs = {"type": pd.Categorical(list(types) * 5), "depth": counts.sum(axis=1, dtype="float32")}
    return ad.AnnData(
        kind(counts),
        pd.DataFrame(obs, [f"cell{seed}-{row}" for row in range(rows)]),
        pd.DataFrame({"symbol": list(genes.upper()), "seen": counts.sum(axis=0)}, list(genes)),
        layers={"twice": kind(2 * counts)},
        obsm={"pca": random.random((rows, 2))},
        uns={"note": "left out"},
    )


@pytest.fixture
def save(tmp_path):
    def run(name, data, writer="plain"):
        WRITERS[writer](data, path := tmp_path / f"{name}.{'zarr' if writer == 'zarr' else 'h5ad'}")
        return path

    return run


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def assert_as_anndata(config, expected, **options):
    reader = Reader(config, **options)
    rows, expected = reader[:], expected[:, reader.coords["var"]]
    assert rows.keys() == {"X", "layers/twice", "obsm/pca", "obs/_index", "obs/type", "obs/depth"}
    np.testing.assert_array_equal(dense(rows["X"]), dense(expected.X))
    np.testing.assert_array_equal(dense(rows["layers/twice"]), dense(expected.layers["twice"]))
    np.testing.assert_array_equal(rows["obsm/pca"], expected.obsm["pca"])
    types = [[*reader.classes, None][code] for code in rows["obs/type"]]
    assert types == [None if one != one else one for one in expected.obs["type"]]
    assert rows["obs/_index"] == list(expected.obs_names) and reader.dims["X"] == ("var",)
    assert reader.coords["var/symbol"].tolist() == [name.upper() for name in expected.var_names]


@both_ways
@pytest.mark.parametrize("writer", WRITERS)
def test_genes_and_categories_are_joined_by_name(save, config, take, writer):
    first, second = cells(), cells("fgcba", ("T", None, "Mono"), 1, dtype="int16")
    report = take([save("a", first, writer), save("b", second, writer)], config)
    assert noted(report, "'seen' were left out") and not noted(report, "'X' has no address")
    later = cells("gb", ("DC", "B"), 2)
    take(save("c", later, writer), config)
    for index in (False, True):
        assert_as_anndata(config, ad.concat([first, second, later], join="outer"), index=index)
    reader = Reader(config, index=True)
    batch = reader[[21, 3, 21]]["X"]
    assert isinstance(batch, sparse.csr_array) and batch.dtype == "float32"
    np.testing.assert_array_equal(batch.toarray(), reader[:]["X"].toarray()[[21, 3, 21]])
    assert not verify_dataset(config.store(), sources=config.sources()).faults


@both_ways
def test_sharded_zarr_3(save, config, take):
    # From 0.14 on, AnnData writes no other format.
    zarr_3 = {"zarr_write_format": 3} if hasattr(ad.settings, "zarr_write_format") else {}
    with ad.settings.override(auto_shard_zarr_v3=True, **zarr_3):
        take(save("a", cells(), "zarr"), config)
    assert_as_anndata(config, cells())


@both_ways
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_matrix])
def test_dense_matrices(save, config, take, kind):
    first, second = cells(kind=np.asarray), cells("gcb", seed=1, kind=kind)
    take([save("a", first), save("b", second)], config)
    expected = ad.concat([first, second], join="outer", fill_value=np.nan if kind is np.asarray else 0)
    assert_as_anndata(config, expected)


def test_csc_is_imported_and_not_linked(save, config, monkeypatch):
    monkeypatch.setattr("objds.importers.formats.anndata.matrices._TRANSPOSED_ENTRIES", 20)
    monkeypatch.setattr("objds.importers.formats.anndata.matrices._SCANNED_ENTRIES", 10)
    path = save("a", data := cells(kind=sparse.csc_matrix))
    with pytest.raises(DataError, match=r"'X' is stored by column.*import it"):
        link(path, config)
    import_data(path, config)
    assert_as_anndata(config, data)


@both_ways
def test_text_that_anndata_left_as_it_is_joins_the_categories(save, config, take):
    first, second = cells(), cells(seed=1)[:2].copy()
    second.obs["type"] = ["Mono", "T"]
    take([save("a", first), save("b", second)], config)
    assert_as_anndata(config, ad.concat([first, second]))


def test_each_advice_gives_the_right_rows(save, advised, values):
    data = cells(types=("B", None))
    data.obs["age"] = pd.array([7, None] * 5, "Int64")
    data.obsm["parts"] = pd.DataFrame({"x": range(10)}, data.obs_names)
    found = advised("--mask obs/age", save("a", data), "--select", "obs/age", "--select", "obsm/parts")
    assert found == {"obs/age": [7, 0] * 5, "obs/age_valid": [True, False] * 5, "obsm/parts/x": [*range(10)]}
    found = advised("--mask obs/type", "a.h5ad", "--select", "obs/type", "--type", "obs/type=str")
    assert found["obs/type"] == ["B", ""] * 5


def test_genes_that_cant_be_matched_are_refused(save, config, refused):
    path = save("a", cells())
    refused(DataError, "shares no gene", [path, save("b", cells("xyz"))])
    refused(DataError, "some genes share a name", [path, save("c", cells("aab"))])
    refused(DataError, "'type' is a part of an AnnData", path, group="obs")
    import_data(path, config)
    refused(DataError, "lacks: 'g'.*--refresh", save("d", cells("ag")))


@both_ways
@pytest.mark.parametrize(("key", "value"), [("indptr", 999), ("indices", 6), ("indices", -1)])
def test_a_damaged_matrix_gives_no_row(save, config, take, key, value):
    with h5py.File(path := save("a", cells()), "a") as file:
        file["X"][key][2] = value
    with pytest.raises(DataError, match=r"a\.h5ad.*(indptr|indices)|'X' has a column outside"):
        take(path, config)
        Reader(config)[:]


def test_the_categories_of_older_files(save, config):
    with h5py.File(path := save("a", cells()), "a") as file:
        file.move("obs/type/categories", "obs/__categories/type")
        file["obs/codes"] = file["obs/type/codes"][:]
        del file["obs/type"]
        file.move("obs/codes", "obs/type")
        file["obs/type"].attrs["categories"] = file["obs/__categories/type"].ref
    import_data(path, config)
    assert_as_anndata(config, cells())
