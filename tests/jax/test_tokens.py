import numpy as np
import pytest

import objds.jax
from objds import Packed, Reader
from objds.errors import ConfigError
from tests.support.documents import document, long_tailed, save_documents

LENGTHS = np.clip(long_tailed(200, 12), 1, 64)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_documents({"endpoint": tmp_path_factory.mktemp("store")}, LENGTHS, 5000)


def test_packs_stream(config):
    packed = Packed(Reader(config), "input_ids", 32, "best_fit")
    batch, _ = next(objds.jax.batches(packed, 4, "ordered"))
    assert {name: one.tolist() for name, one in batch.items()} == {
        name: one.tolist() for name, one in packed[:4].items()
    }


def test_a_budget_gives_a_shape_for_each_width_and_a_mask_of_tokens(config):
    options = {"max_tokens": 128, "length": "input_ids", "multiple_of": 16}
    stream, shapes, seen = (
        objds.jax.batches(Reader(config, with_index=True), mode="epochs", **options),
        set(),
        [],
    )
    for _ in range(stream.steps_per_epoch):
        batch, mask = next(stream)
        shapes.add(mask.shape)
        columns = batch["input_ids"], batch["dataset_sample_index"], mask
        for tokens, row, real in zip(*map(np.asarray, columns), strict=True):
            assert not tokens[~real].any()
            if real.any():
                assert tokens[real].tolist() == document(row, LENGTHS[row]).tolist()
                seen.append(row)
    assert sorted(seen) == list(range(200))
    assert shapes == {(8, 16), (4, 32), (2, 48), (2, 64)}
    with pytest.raises(ConfigError, match="one shape"):
        stream.functional()
    with pytest.raises(ConfigError, match="sequences"):
        objds.jax.batches(Reader(config), max_tokens=128, length=LENGTHS)
