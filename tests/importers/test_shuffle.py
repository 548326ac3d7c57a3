import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

from objds import DataConfig, Reader, import_data
from objds.cli import main
from objds.errors import ConfigError, StoreError
from tests.importers.helpers import values_of, write_hdf5

ROWS = 20_000
TABLE = pa.table(
    {
        "n": range(ROWS),
        "half": [n % 8.0 for n in range(ROWS)],
        "text": ["é" * (n % 4) for n in range(ROWS)],
        "grid": [[[n, n]] * (n % 3) for n in range(ROWS)],
    }
)


@pytest.mark.slow
@pytest.mark.parametrize("buffer", [2**25, 2**16], ids=["in memory", "spilled"])
def test_rows_stay_whole_and_land_anywhere(values, config, monkeypatch, buffer):
    monkeypatch.setattr("objds.write.shuffling._BUFFER_BYTES", buffer)
    source = pa.Table.from_batches(TABLE.to_batches(500))
    found = values(source, shuffle=3, types={"half": ml_dtypes.bfloat16.__name__})
    order = found["n"]
    assert sorted(order) == list(range(ROWS)) and found == TABLE.take(order).to_pydict()
    # Chi-square with 81 degrees of freedom, of where each tenth of the rows went; and neighbours part.
    counts = np.histogram2d(order, range(ROWS), 10)[0]
    assert 40 < ((counts - 200) ** 2 / 200).sum() < 140
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03
    for seed, same in ((3, True), (0, False)):
        import_data(source, config, refresh=True, shuffle=seed, types={"half": "bfloat16"})
        assert (Reader(config)[:]["n"].tolist() == order) == same


def test_memory_is_bounded(tmp_path, config, monkeypatch):
    monkeypatch.setattr("objds.importers.surveying.batches.BATCH_BYTES", 2**18)
    monkeypatch.setattr("objds.write.shuffling._BUFFER_BYTES", 2**20)
    path = write_hdf5(tmp_path / "a.h5", {"x": np.zeros((2**13, 2**12), "uint8")})
    config = config.replace(max_object_size=2**20)
    import_data(write_hdf5(tmp_path / "loads-modules.h5", {"y": [1]}), config, shuffle=True)
    tracemalloc.start()
    try:
        size = import_data(path, config, refresh=True, shuffle=True, num_worker_threads=1).size
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 2**25 and peak < size / 4
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(StoreError, match="TMPDIR"):
        import_data(path, config, shuffle=True, again=True)


def test_the_seed_is_optional_and_logs_are_refused(tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    write_hdf5(tmp_path / "a.h5", {"n": range(50)})
    for arguments in (
        ["--shuffle", "a.h5", "a"],
        ["a.h5", "b", "--shuffle"],
        ["--shuffle", "7", "a.h5", "c"],
    ):
        assert CliRunner().invoke(main, ["import", *arguments]).exit_code == 0
    one, same, other = (values_of(DataConfig.from_url(name))["n"] for name in "abc")
    assert sorted(one) != one == same != other
    refused(ConfigError, "logs apart", "a.h5", logs=True, shuffle=True)
