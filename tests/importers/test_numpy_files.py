import numpy as np
import pytest

from objds.errors import DataError
from tests.importers.helpers import assert_same, stored_json

pytestmark = pytest.mark.usefixtures("small_batches")

X = np.arange(40 * 24).reshape(40, 2, 3, 4)
Y = np.arange(40, dtype="uint8")
TABLE = np.array(
    [(n, [n, 1], f"é{n}") for n in range(40)], [("id", ">i2"), ("☃", "f4", (2,)), ("name", "U3")]
)
FIELDS = {"id": TABLE["id"], "☃": TABLE["☃"], "name": TABLE["name"].tolist()}


@pytest.fixture
def folder(tmp_path):
    def save(**arrays):
        (tmp_path / "in").mkdir(exist_ok=True)
        for name, values in arrays.items():
            np.save(tmp_path / "in" / name, values)
        return tmp_path / "in"

    return save


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<i8", ">f4"])
def test_npy_orders(folder, imported, order, dtype):
    values = X.astype(dtype, order=order)
    assert_same(imported(folder(x=values) / "x.npy"), {"x": values})


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_structured_npy(folder, imported):
    assert_same(imported(folder(t=TABLE)), FIELDS)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, imported, config, save):
    when = np.arange(40).astype("datetime64[ms]")
    save(tmp_path / "a.npz", x=X, f=np.asfortranarray(X), t=TABLE, when=when)
    fields = {f"t/{name}": values for name, values in FIELDS.items()}
    assert_same(imported(tmp_path / "a.npz"), {"x": X, "f": X, "when": np.arange(40), **fields})
    assert stored_json(config, "import.json")["meanings"] == {"when": {"time": "datetime64[ms]"}}


def test_differently_named_files_are_attributes(folder, imported):
    assert_same(imported(folder(x=X, y2=Y)), {"x": X, "y2": Y})


def test_numbered_files_are_joined_in_natural_order(folder, imported, refused):
    source = folder(x_10=X[9:], x_2=X[:9], y_10=Y[9:], y_2=Y[:9])
    assert_same(imported(source), {"x": X, "y": Y})
    refused(DataError, "don't pair up", folder(y_11=Y))


def test_join_overrides_the_guess(folder, imported):
    source = folder(q1=Y, q2=Y + 1)
    assert_same(imported(source, join="columns"), {"q1": Y, "q2": Y + 1})
    both = [folder(train=Y[:3]) / "train.npy", folder(test=Y[3:]) / "test.npy"]
    assert_same(imported(both, join="rows"), {"data": Y})


def test_pickles_are_refused(folder, tmp_path, refused, imported):
    objects = np.array([{}] * 40)
    refused(DataError, "'o' holds pickled objects", folder(o=objects))
    np.savez(tmp_path / "a.npz", y=Y, o=objects, rate=3)
    refused(DataError, "'o' holds pickled objects.*--skip o", tmp_path / "a.npz")
    refused(DataError, "a scalar: 'rate'", tmp_path / "a.npz", skip="o")
    assert_same(imported(tmp_path / "a.npz", select="y"), {"y": Y})


def test_damage_is_refused(folder, tmp_path, refused):
    path = folder(x=X) / "x.npy"
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    refused(DataError, "x.npy.*cut short", path)
    path.write_bytes(whole * 2)
    refused(DataError, "x.npy.*several arrays", path)
    np.savez(path := tmp_path / "a.npz", x=X)
    damaged = bytearray(path.read_bytes())
    damaged[6000] ^= 1
    path.write_bytes(damaged)
    refused(DataError, "a.npz.*CRC", path)


def test_files_pair_up_by_folder_and_by_split(tmp_path, values):
    for number, name in enumerate(
        ["a/x", "b/x", "b/y", "a/y", "c/x_train", "c/y_train", "c/x_test", "c/y_test"]
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, [number])
    assert values([tmp_path / f"{name}.npy" for name in ("a/x", "b/x", "b/y", "a/y")]) == {
        "x": [0, 1],
        "y": [3, 2],
    }
    assert values(tmp_path / "c", split="test") == {"x": [6], "y": [7]}
    assert values(tmp_path / "c", split="all") == {"x": [6, 4], "y": [7, 5]}
    assert values(tmp_path / "c", select="*_train") == {"x_train": [4], "y_train": [5]}
    named = [tmp_path / "c" / f"{name}.npy" for name in ("x_train", "x_test", "y_test", "y_train")]
    assert values(named, split="all") == {"x": [4, 6], "y": [5, 7]}
