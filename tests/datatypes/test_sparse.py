import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import sparse

import objds
from objds import DataConfig, DataSaver, Reader
from objds.errors import ConfigError, DataError, SchemaError
from objds.importers import export_data
from objds.torch import DataLoader, Dataset, Mix, Windows

pytestmark = pytest.mark.filterwarnings(
    "ignore:Sparse CSR tensor support is in beta",
    "ignore:Sparse invariant checks:UserWarning:torch.multiprocessing.reductions",
)

DENSE = (np.arange(40 * 7).reshape(40, 7) % 11 * (np.arange(40) % 5 > 0)[:, None] // 6).astype(
    "float32"
) * 1.5


@pytest.fixture
def config(tmp_path):
    attributes = [("x", "sparse", 7), ("n", "int64")]
    config = DataConfig(tmp_path, dataset_name="rows", attributes=attributes, max_object_size=200)
    with DataSaver(config) as saver:
        kinds = (sparse.csr_array, sparse.csc_matrix, sparse.coo_array, np.asarray, list)
        for start, kind in zip(range(0, 30, 6), kinds, strict=True):
            saver({"x": kind(DENSE[start : start + 6]), "n": np.arange(start, start + 6)})
        saver({"x": torch.from_numpy(DENSE[30:38]).to_sparse_csr(), "n": np.arange(30, 38)})
        saver.append({"x": sparse.csr_matrix(DENSE[38]), "n": 38})
        saver.append({"x": sparse.coo_array(DENSE[39]), "n": 39})
    return config.replace(attributes=None)


@pytest.mark.parametrize("index", [False, True])
def test_a_reader_gives_csr_arrays(config, index):
    reader, rows = Reader(config, index=index), [39, 0, 7, 7, 22]
    batch = reader[rows]["x"]
    assert isinstance(batch, sparse.csr_array)
    np.testing.assert_array_equal(batch.toarray(), DENSE[rows], strict=True)
    np.testing.assert_array_equal(reader[7]["x"].toarray(), DENSE[7], strict=True)
    assert (
        reader[[]]["x"].shape == (0, 7) and reader.lengths("x").tolist() == (DENSE > 0).sum(axis=1).tolist()
    )
    np.testing.assert_array_equal(Reader(config, decode={"x": "dense"})[:]["x"], DENSE, strict=True)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loader", [DataLoader, torch.utils.data.DataLoader])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.strided])
def test_loaders_give_sparse_or_dense_tensors(config, loader, workers, layout):
    dataset, seen = Dataset(config, decode={"x": "dense"} if layout is torch.strided else None), []
    for x, n in loader(dataset, 16, shuffle=True, num_workers=workers):
        assert x.layout is layout
        np.testing.assert_array_equal(x.to_dense(), DENSE[n])
        seen += n.tolist()
    assert sorted(seen) == [*range(40)]


def test_rows_mixes_and_windows(config):
    dataset = Dataset(config)
    assert dataset[7][0].to_dense().tolist() == DENSE[7].tolist()
    joined = torch.utils.data.ConcatDataset([dataset, dataset])
    mix = Mix({"a": dataset, "b": dataset.select(range(9))})
    for loader in (torch.utils.data.DataLoader(joined, 50), DataLoader(mix, 16, shuffle=True)):
        x, n, *_ = next(iter(loader))
        assert x.layout is torch.sparse_csr and x.to_dense().tolist() == DENSE[n].tolist()
    with pytest.raises(ConfigError, match="'dense'"):
        Windows(dataset, {"x": (0, 2)})
    assert (
        Windows(dataset.with_options(decode={"x": "dense"}), {"x": (0, 2)})[5][0].tolist()
        == DENSE[5:7].tolist()
    )


def test_what_would_change_is_refused(tmp_path):
    with pytest.raises(SchemaError, match="width"):
        objds.DataAttribute("x", "sparse")
    config = DataConfig(tmp_path, dataset_name="rows", attributes=("x", "sparse[uint8]", 3))
    outside = sparse.csr_array(np.eye(3))
    outside.indices[1] = 3
    with DataSaver(config) as saver:
        for wrong, cause in [
            (np.diag([1, 1, 300]), "row 2.*300"),
            (np.eye(4), "shape"),
            (outside, "no valid"),
        ]:
            with pytest.raises(DataError, match=cause):
                saver({"x": wrong})
        saver({"x": sparse.csr_array(([1, 2, 4], [2, 0, 2], [0, 3]), (1, 3))})
    assert Reader(config)[:]["x"].data.tolist() == [2, 5]


@pytest.mark.parametrize("ending", ["h5", "npz"])
def test_an_export_imports_as_the_same(config, tmp_path, ending):
    export_data(config, path := tmp_path / f"a.{ending}")
    objds.import_data(path, again := config.replace(dataset_name="again"))
    np.testing.assert_array_equal(Reader(again)[:]["x"].toarray(), DENSE)


def test_they_are_queried_shown_and_edited(config, tmp_path):
    with objds.DataEditor(config) as editor:
        editor.update([0], {"x": sparse.csr_array(np.eye(1, 7, 4))})
        editor.delete([1])
    with objds.DataEditor(config) as editor:
        editor.add_column(("y", "sparse", 7), sparse.csr_array(DENSE[1:]))
    objds.compact(config)
    reader = Reader(config)
    np.testing.assert_array_equal(reader[1:]["x"].toarray(), DENSE[2:])
    np.testing.assert_array_equal(reader[:]["y"].toarray(), DENSE[1:])
    assert pa.table(reader)["x"][0].as_py() == {"indices": [4], "values": [1.0]}
    with pytest.warns(objds.ObjdsWarning, match="leaves out the breaks"):
        export_data(config, tmp_path / "a.jsonl")
    assert '"x":{"indices":[4],"values":[1.0]}' in (tmp_path / "a.jsonl").read_text()
    assert (
        "of 7" in reader.show()._repr_html_() and reader.describe()["attributes"]["x"]["lengths"]["min"] == 0
    )


def test_ingest_and_map_take_them(config, tmp_path):
    made = config.replace(dataset_name="made", attributes=("x", "sparse", 7))
    objds.ingest(lambda at: {"x": sparse.csr_array(DENSE[at : at + 20])}, [0, 20], made, workers=1)
    np.testing.assert_array_equal(Reader(made)[:]["x"].toarray(), DENSE)
    doubled = made.replace(dataset_name="doubled", attributes=None)
    objds.map(lambda row: {"x": row["x"] * 2}, Reader(config), doubled, workers=1)
    np.testing.assert_array_equal(Reader(doubled)[:]["x"].toarray(), 2 * DENSE)
