"""Files that AnnData writes."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix

from objds.errors import SchemaError
from tests.importers.helpers import noted, stored_json, values_of
from tests.importers.netcdf_files import both_ways

X = np.arange(9.0).reshape(3, 3)


@pytest.fixture
def cells(tmp_path):
    """As many genes as cells, so that only the layout tells them apart."""

    def save(name, types, genes="pqr", matrix=X):
        obs = pd.DataFrame(
            {"type": pd.Categorical(types), "batch": pd.Categorical([5, 9, 5])}, pd.Index(list("xyz"), object)
        )
        var = pd.DataFrame({"mean": [1.0, 2.0, 3.0]}, pd.Index(list(genes), object))
        data = anndata.AnnData(
            matrix, obs, var, uns={"note": "a"}, obsm={"umap": X[:, :2]}, obsp={"near": csr_matrix(X)}
        )
        with anndata.settings.override(allow_write_nullable_strings=True):
            data.write_h5ad(tmp_path / name)
        return tmp_path / name

    return save


@both_ways
def test_categories_come_as_their_values(cells, config, tmp_path, take):
    paths = [cells("a.h5ad", ["B", "T", "B"]), cells("b.h5ad", ["T", "NK", "T"])]
    config = config.replace(allow_sources=[tmp_path])
    assert noted(take(paths, config, format="hdf5"), "no row for each cell")
    found, expected = values_of(config), anndata.concat(list(map(anndata.read_h5ad, paths)), index_unique="-")
    assert found["X"] == expected.X.tolist() and found["obsm/umap"] == expected.obsm["umap"].tolist()
    assert [found["obs/type"], found["obs/batch"]] == [
        expected.obs[key].tolist() for key in ("type", "batch")
    ]
    assert not any(name.startswith("var") for name in found)
    assert stored_json(config, "import.json")["sources"][str(paths[0])]["var"]["values"] == list("pqr")


def test_codes_that_are_asked_for_must_stand_for_the_same(cells, values, refused):
    paths = [cells("a.h5ad", ["B", "T", "B"]), cells("b.h5ad", ["T", "NK", "T"])]
    for options in ({"skip": "obs/*/categories"}, {"select": "obs/type/codes"}):
        assert values(paths[0], format="hdf5", **options)["obs/type/codes"] == [0, 1, 0]
        refused(SchemaError, "'B', 'T'.*'NK', 'T'", paths[1], format="hdf5", **options)


def test_each_advice_gives_the_right_rows(cells, advised):
    first, hdf5 = cells("a.h5ad", ["B", "T", "B"]), ("--from", "hdf5")
    found = advised("--mask obs/type", cells("missing.h5ad", ["T", None, "B"]), *hdf5)
    assert (found["obs/type"], found["obs/type_valid"]) == (["T", "", "B"], [True, False, True])
    for other in (
        cells("genes.h5ad", ["T"] * 3, genes="rqp"),
        cells("sparse.h5ad", ["T"] * 3, matrix=csr_matrix(X)),
    ):
        found = advised("--skip X", first, other, *hdf5)
        assert found["obs/type"] == ["B", "T", "B", "T", "T", "T"] and "X" not in found


def test_the_categories_of_older_files(tmp_path, values):
    for name, categories in (("a", ["B", "T"]), ("b", ["NK", "T"])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["obs/__categories/type"], file["obs/type"] = categories, np.int8([1, 0, 0])
            file["obs/type"].attrs["categories"] = file["obs/__categories/type"].ref
    assert values(tmp_path / "*.h5") == {"obs/type": ["T", "B", "B", "T", "NK", "NK"]}
