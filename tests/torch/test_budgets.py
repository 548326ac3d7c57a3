import json
import pickle
import re
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from objds import ObjdsWarning, Reader
from objds.errors import ConfigError, DataError
from objds.torch import BatchSampler, DataLoader, Dataset, Packed, pad_collate
from tests.support.children import forked
from tests.support.documents import PLACES, document, long_tailed, save_documents

LENGTHS = np.clip(long_tailed(1500, 12), 1, 200)
BUDGET = {"max_tokens": 200, "length": "input_ids"}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_documents({"endpoint": tmp_path_factory.mktemp("store")}, LENGTHS, 5000)


def numbers(sequences):
    return [int(one[0]) // PLACES - 1 for one in sequences]


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    rows=st.just(list(range(1500))) | st.lists(st.integers(0, 1499), max_size=80),
    longest=st.sampled_from([0, 3, 70, 5000]),
    spare=st.sampled_from([8, 1000, 2**30]),
    multiple=st.sampled_from([1, 8]),
    shuffle=st.sampled_from([None, False, "global"]),
)
def test_each_row_comes_once_within_the_budget_and_pads_under_5_percent(
    config, rows, longest, spare, multiple, shuffle
):
    lengths = np.minimum(long_tailed(len(rows), 1 + longest // 9), longest)
    options = {"max_tokens": longest + spare, "length": lengths, "multiple_of": multiple}
    sampler = BatchSampler(Dataset(config).select(rows), shuffle=shuffle, **options)
    sizes = np.maximum(lengths + -lengths % multiple, multiple)
    for _ in range(2):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
        padded = [len(batch) * sizes[batch].max() for batch in batches]
        assert max(padded, default=0) <= longest + spare
        assert sizes.sum() >= 0.95 * sum(padded)


def test_batches_are_full_shuffled_and_new_in_each_epoch(config):
    loader = DataLoader(Dataset(config), collate_fn=pad_collate, **BUDGET)
    first, second = ([batch for (batch,) in loader] for _ in range(2))
    for values, lengths in first:
        for number, row, length in zip(numbers(values), values, lengths, strict=True):
            assert row[:length].tolist() == document(number, LENGTHS[number]).tolist()
    assert np.mean([values.numel() for values, _ in first]) > 0.8 * 200
    assert abs(np.corrcoef([values.shape[1] for values, _ in first], range(len(first)))[0, 1]) < 0.3
    sets = [{frozenset(numbers(values)) for values, _ in one if len(values) > 5} for one in (first, second)]
    assert len(sets[0] & sets[1]) < 0.2 * len(sets[0])
    assert loader.batch_size is None and len(loader.sampler) == 1500
    assert loader.indices_at(3, epoch=1).tolist() == numbers(second[3].values)
    fixed = BatchSampler(Dataset(config), shuffle=False, **BUDGET)
    assert list(fixed) == list(fixed)


def test_saved_states_keep_their_batches(config):
    sampler = BatchSampler(Dataset(config), max_tokens=64, length=np.arange(1500) * 7 % 61, seed=3, lanes=2)
    assert (len(sampler), list(sampler)[:3]) == (934, [[1331], [945, 823], [749]])


def test_the_budget_counts_the_collates_multiple(config):
    collate = partial(pad_collate, attention_mask=True, multiple_of=8)
    batches = list(DataLoader(Dataset(config, as_dict=True), collate_fn=collate, **BUDGET))
    assert max(batch["input_ids"].numel() for batch in batches) == 200
    assert sum(batch["attention_mask"].sum() for batch in batches) == LENGTHS.sum()


def test_ranks_take_equal_steps_and_resume_from_every_one_in_another_shape(config):
    dataset = Dataset(config).select(slice(300))

    def loaders(world_size):
        options = {"lanes": 2, "with_mask": True, "world_size": world_size, **BUDGET}
        return [DataLoader(dataset, rank=rank, **options) for rank in range(world_size)]

    def real(steps):
        return sorted(
            row
            for step in steps
            for (batch,), mask in step
            for row, counts in zip(numbers(batch), mask, strict=True)
            if counts
        )

    first, seen = loaders(3), []
    for step in zip(*first, strict=True):
        seen += real([step])
        others = loaders(2)
        for one in others:
            one.load_state_dict(json.loads(json.dumps(first[0].state_dict())))
        assert sorted(seen + real(zip(*others, strict=True))) == list(range(300))
    assert sorted(seen) == list(range(300))
    with pytest.raises(ConfigError, match="another view"):
        DataLoader(dataset, max_tokens=300, length="input_ids").load_state_dict(first[0].state_dict())


@pytest.mark.slow
def test_workers_threads_and_a_pickle_give_the_same(config):
    dataset = Dataset(config, transform=lambda row, rng: [row[0], rng.random()])
    make = partial(DataLoader, dataset, collate_fn=pad_collate, **BUDGET)
    wanted = list(make())
    torch.testing.assert_close(list(make(**forked(2))), wanted)
    torch.testing.assert_close(list(make(num_threads=2)), wanted)
    assert len(set(torch.cat([draws for _, draws in wanted]).tolist())) == 1500
    sampler = BatchSampler(Dataset(config), **BUDGET)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["shuffle", "epochs", "ordered", "random"])
def test_a_stream_resumes_from_every_step_on_other_ranks(config, mode):
    def streams(world_size):
        reader = Reader(config).select(slice(150))
        return [
            reader.batches(mode=mode, rank=one, world_size=world_size, **BUDGET) for one in range(world_size)
        ]

    def real(stream):
        batch, mask = next(stream)
        assert len(mask) * max(map(len, batch["input_ids"])) <= 200
        return [numbers(batch["input_ids"])] if mask.all() else []

    first, (alone,), seen = streams(3), streams(1), []
    for _ in range(first[0].steps_per_epoch + 2):
        alone.load_state_dict(first[0].state_dict())
        step = [batch for one in first for batch in real(one)]
        assert sorted(step) == sorted(batch for _ in step for batch in real(alone))
        seen += step
    assert mode == "random" or {row for batch in seen for row in batch} == set(range(150))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::objds.ObjdsWarning")
def test_a_small_cache_downloads_about_once_with_the_advised_shuffle(s3_location, tmp_path):
    config = save_documents(s3_location, np.minimum(long_tailed(16_000, 100), 512), "200kB")
    dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit="4MB")
    size, rows = dataset.view.storage.shards.cached_sizes.sum(), 0
    with pytest.warns(ObjdsWarning, match="too small") as warned:
        DataLoader(dataset, max_tokens=4096, length="input_ids")
    advised = int(re.search(r"shuffle_shards=(\d+)", str(warned[0].message))[1])
    for (batch,) in DataLoader(dataset, max_tokens=4096, length="input_ids", shuffle_shards=advised):
        rows += len(batch)
    assert size > 9e6 and rows == 16_000
    assert dataset.stats["bytes_downloaded"] < 1.3 * size


def test_bad_input_is_refused_by_name(config):
    dataset, worst = Dataset(config), int(LENGTHS[10:20].argmax())
    with pytest.raises(DataError, match=rf"Row {worst} \(global row {10 + worst}\) has the length"):
        DataLoader(dataset.select(slice(10, 20)), max_tokens=3, length="input_ids")
    for options, cause in [
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": None}, "with max_tokens"),
        ({"length": None}, "1,500 rows"),
        ({"length": "text"}, "input_ids"),
        ({"length": -LENGTHS}, "not negative"),
        ({"length": LENGTHS * np.nan}, "finite"),
        ({"batch_size": 8}, "no batch_size"),
        ({"max_rows": 0}, "max_rows"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            DataLoader(dataset, **BUDGET | options)
    with pytest.raises(ConfigError, match="all have one length"):
        DataLoader(Packed(dataset, "input_ids", 8), **BUDGET)
    with pytest.raises(ConfigError, match="no superbatch"):
        Reader(config).batches(superbatch=2, **BUDGET)
