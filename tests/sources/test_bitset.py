import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from objds import DataConfig, DataSaver, Reader
from objds.views import bitset
from objds.views.view import View
from tests.support.logs import save_logs


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 2000), st.sampled_from([0.02, 0.5, 0.99, 1]), st.integers(0, 99), st.slices(2000))
def test_bits_answer_as_the_list_does(total, share, seed, cut):
    mask = np.random.default_rng(seed).random(total) < share
    bits = np.packbits(np.append(mask, np.zeros(256 - total % 256, bool)), bitorder="little")
    cut = slice(cut.start, cut.stop)
    rows, held = np.flatnonzero(mask)[cut], bitset.Bitset(bits)[cut]
    assert len(held) == len(rows)
    assert held.take(np.arange(len(rows))[::-1]).tolist() == rows[::-1].tolist()
    assert np.asarray(held).tolist() == rows.tolist()
    edges = np.arange(-2, total + 300)
    assert held.searchsorted(edges).tolist() == rows.searchsorted(edges).tolist()


def test_a_view_of_bits_is_the_same_view(folder_location, monkeypatch):
    reader = Reader(save_logs(folder_location, [50, 200, 0, 30, 300]))
    mask = np.random.default_rng(0).random(len(reader)) < 0.6
    listed = reader.select(np.flatnonzero(mask))
    monkeypatch.setattr(bitset, "_MOST_LISTED", 0)
    held = reader.filter(lambda rows: mask[rows["number"] - 1], ["number"])
    assert isinstance(held.view.rows, bitset.Bitset)

    def facts(one):
        view, stream = one.view, one.batches(7, lanes=2)
        taken = one[:]["number"].tolist(), next(stream)[0]["number"].tolist(), stream.state_dict()
        return taken, one.logs, view.grouped().ends.tolist(), view.before(99).digest, one[-1]["number"]

    for derived in [
        lambda one: pickle.loads(pickle.dumps(one)),
        lambda one: one.select(slice(5, -9)),
        lambda one: one.select(slice(None, None, -2)),
        lambda one: one.select(np.arange(len(one)) % 3 > 0),
        lambda one: one.split(by="log").test,
        lambda one: one.select_logs(["1", "4"]),
    ]:
        assert facts(derived(held)) == facts(derived(listed))
    everything = reader.select(np.ones(len(reader), bool))
    assert everything.view.digest == View(reader.view.storage).digest


@pytest.mark.slow
def test_a_large_filter_takes_about_a_bit_a_row(folder_location):
    config = DataConfig(**folder_location, dataset_name="d", attributes=[("x", "uint8", ())])
    values = np.random.default_rng(0).integers(4, size=5_000_000, dtype=np.uint8)
    with DataSaver(config) as saver:
        saver({"x": values})
    reader = Reader(config)
    reader.prefetch()
    tracemalloc.start()
    try:
        kept = reader.filter(lambda rows: rows["x"] > 0)
        stream = kept.batches(1000)
        assert tracemalloc.get_traced_memory()[0] < 1.5 * len(values) / 8
    finally:
        tracemalloc.stop()
    assert len(kept) == np.count_nonzero(values)
    assert next(stream)[0]["x"].all()
    assert (kept[::997]["x"] == values[values > 0][::997]).all()
