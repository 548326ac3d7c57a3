import re
import shlex

import hdf5plugin  # noqa: F401  (before netCDF4, whose own filters h5py would take otherwise)
import pytest
from click.testing import CliRunner

from objds import DataConfig, Reader, import_data
from objds.cli import main
from tests.importers.helpers import values_of


@pytest.fixture
def config(tmp_path):
    return DataConfig(tmp_path / "store", dataset_name="imported")


@pytest.fixture
def imported(config):
    """Imports into an empty dataset, and gives all its rows."""

    def run(sources, **options):
        run.report = import_data(sources, config, refresh=True, **options)
        reader = Reader(config)
        assert len(reader) == run.report.rows
        return reader.take(range(len(reader)), decode=False)

    return run


@pytest.fixture
def refused(config):
    """Checks the error, and that nothing was published. The dataset may have the sources already."""

    def run(kind, pattern, sources, **options):
        before = config.get_length
        with pytest.raises(kind, match=pattern):
            import_data(sources, config, **{"again": True, **options})
        assert config.get_length == before

    return run


@pytest.fixture
def small_batches(monkeypatch):
    """So that small files are read in many pieces."""
    monkeypatch.setattr("objds.importers.surveying.batches.BATCH_BYTES", 200)
    monkeypatch.setattr("objds.importers.surveying.batches._CHUNKED_BYTES", 1000)
    monkeypatch.setattr("objds.importers.formats.npy_arrays._WINDOW_BYTES", 1000)


@pytest.fixture
def advised(config, tmp_path, monkeypatch):
    """Runs the command, then again with the flags that its error gives. Returns the rows."""
    monkeypatch.chdir(tmp_path)

    def run(advice, *arguments):
        arguments = ["import", *map(str, arguments), config.url, "--refresh"]
        refusal = CliRunner().invoke(main, arguments, catch_exceptions=False)
        found = re.search(advice, refusal.output)
        assert refusal.exit_code == 1 and found, refusal.output
        result = CliRunner().invoke(main, [*arguments, *shlex.split(found[0])], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return values_of(config)

    return run


@pytest.fixture
def values(config):
    """Imports into an empty dataset, and gives all its rows as plain lists."""

    def run(sources, **options):
        run.report = import_data(sources, config, refresh=True, **options)
        run.types = {attribute.name: attribute.type for attribute in run.report.attributes}
        return values_of(config)

    return run


@pytest.fixture
def write(tmp_path):
    def run(name, contents):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return path

    return run


@pytest.fixture
def datasets(monkeypatch):
    """Hugging Face's library, which must ask no server."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets
