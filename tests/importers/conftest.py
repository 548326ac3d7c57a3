import pytest

from objds import DataConfig, Reader, import_data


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
    """Checks the error, and that nothing was published."""

    def run(kind, pattern, sources, **options):
        before = config.get_length
        with pytest.raises(kind, match=pattern):
            import_data(sources, config, **options)
        assert config.get_length == before

    return run


@pytest.fixture
def small_batches(monkeypatch):
    """So that small files are read in many pieces."""
    monkeypatch.setattr("objds.importers.batches.BATCH_BYTES", 200)
    monkeypatch.setattr("objds.importers.batches._CHUNKED_BYTES", 1000)
    monkeypatch.setattr("objds.importers.npy._WINDOW_BYTES", 1000)
