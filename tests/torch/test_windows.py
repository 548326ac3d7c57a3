import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, default_collate

from objds import DataConfig, DataSaver
from objds.errors import ConfigError, RowIndexError, UnknownNameError
from objds.torch import DataLoader, Dataset, Windows
from tests.support.children import forked
from tests.support.logs import ZLIB, rows_of, save_logs
from tests.support.numbered import payload, save_numbered

pytestmark = pytest.mark.filterwarnings("error::objds.ObjdsWarning")
LENGTHS = [40, 3, 0, 1, 70, 12]
LOG_OF = np.repeat(np.arange(len(LENGTHS)), LENGTHS).tolist()
SPANS = {"obs/state": (-2, 4), "number": 0}


@pytest.fixture
def dataset(folder_location):
    return Dataset(save_logs(folder_location, LENGTHS))


def modelled(rows, spans, stored, stride, edges, valid):
    """Each window by the definition, as (anchor, the offsets that are real); None if it must be refused."""
    offsets = {at for span in spans.values() for at in range(*span)}
    hull = range(min(offsets), max(offsets) + 1)

    def reaches(anchor, row):
        between = range(min(anchor, row), max(anchor, row) + 1)
        return all(one in rows and LOG_OF[one] == LOG_OF[anchor] for one in between)

    real = {anchor: [at for at in hull if reaches(anchor, anchor + at)] for anchor in sorted(rows)}
    fitting = [anchor for anchor in real if len(real[anchor]) == len(hull)]
    if stored:
        anchors = [row for row in real if (row - LOG_OF.index(LOG_OF[row])) % 3 == 0][::stride]
        if edges == "error" and set(anchors) - set(fitting):
            return None
        anchors = [anchor for anchor in anchors if edges == "pad" or anchor in fitting]
    else:
        anchors, first = [], None
        for anchor in fitting:
            first = first if first is not None and reaches(anchor, first) else anchor
            anchors += [anchor] * ((anchor - first) % stride == 0)
    return [
        (anchor, real[anchor])
        for anchor in anchors
        if not valid or all((anchor + at) % 23 != 7 for at in offsets.intersection(real[anchor]))
    ]


@pytest.mark.parametrize(
    ("place", "compressor", "index", "rounds"),
    [("folder", None, False, 150), ("s3", ZLIB, False, 40), ("s3", ZLIB, True, 40), ("s3", None, True, 40)],
)
def test_windows_match_their_definition(request, place, compressor, index, rounds):
    config = save_logs(request.getfixturevalue(f"{place}_location"), LENGTHS, compressor=compressor)
    dataset, draw, seen = Dataset(config, index=index), random.Random(rounds), 0
    for _ in range(rounds):
        rows = draw.choice([range(126), range(draw.randrange(60), 120), draw.sample(range(126), 115) * 2])
        starts = {
            name: draw.randint(-5, 4) for name in draw.sample(["number", "obs/state"], draw.randint(1, 2))
        }
        spans = {name: (start, start + draw.choice([1, 2, 5, 20])) for name, start in starts.items()}
        stored, valid = draw.choice([None, "thirds"]), draw.choice([None, "ok"])
        stride, edges = draw.choice([1, 1, 2, 7]), draw.choice(["error", "drop", "pad"])
        expected = modelled(set(rows), spans, stored, stride, edges, valid)
        if expected is None:
            with pytest.raises(ConfigError, match=r"anchor \d+ needs rows .* log '\d'"):
                Windows(dataset.select(rows), spans, stored, stride, edges, valid=valid)
            continue
        windows = Windows(dataset.select(rows), spans, stored, stride, edges, valid=valid)
        assert windows.anchors.tolist() == [anchor for anchor, _ in expected]
        shards, counts = np.unique(windows.anchors // 16, return_counts=True)
        grouped = windows.view.grouped()
        assert (grouped.shards.tolist(), grouped.ends.tolist()) == (shards.tolist(), counts.cumsum().tolist())
        batch = windows[:]
        assert len(batch) == len(spans) + (edges == "pad")
        for at, (anchor, real) in enumerate(expected):
            for column, (name, span) in zip(batch, spans.items(), strict=False):
                values = rows_of(anchor + np.arange(*span))[name]
                values[~np.isin(np.arange(*span), real)] = 0
                assert np.array_equal(column[at].numpy(), values)
            if edges == "pad":
                assert (np.flatnonzero(batch[-1][at].numpy()) + min(starts.values())).tolist() == real
        seen += len(expected)
    assert seen > 5 * rounds


def test_an_item_is_the_callers_own_and_in_the_order_of_spans(dataset):
    windows = Windows(dataset, {"ok": (0, 2), **SPANS})
    ok, state, number = windows[-1]
    assert (ok.shape, state.shape, number.shape, number.item()) == ((2,), (6, 3), (), 123)
    both = windows[[0, 1]][1]
    both[0].zero_()
    assert both[1].all() and windows[0][1].all()
    assert len(list(windows)) == len(windows) == 35 + 65 + 7
    with pytest.raises(RowIndexError):
        windows[len(windows)]
    named = Dataset(dataset.config, as_dict=True, squeeze=False, with_index=True)
    item = Windows(named, {"ok": (-1, 1)}, [40], edges="pad")[0]
    assert {name: value.tolist() for name, value in item.items()} == {
        "ok": [[False], [True]],
        "window_mask": [False, True],
        "dataset_sample_index": 40,
    }


def numbers_in(batches):
    found = []
    for state, number in batches:
        assert np.array_equal(
            state.numpy(), rows_of(number.numpy()[:, None] - 1 + np.arange(-2, 4))["obs/state"]
        )
        found += (number - 1).tolist()
    return found


@pytest.mark.parametrize("workers", [0, 2])
def test_the_stock_loader(dataset, workers):
    parts = [Windows(part, SPANS) for part in dataset.split(0.5, 0.5)[:2]]
    options = {
        "shuffle": True,
        **forked(workers),
    }
    for windows, anchors in [(parts[0], [*range(2, 37), *range(46, 60)]), (ConcatDataset(parts), None)]:
        anchors = anchors or np.concatenate([part.anchors for part in parts]).tolist()
        assert sorted(numbers_in(torch.utils.data.DataLoader(windows, 16, **options))) == anchors


def test_pickles_transforms_and_subclasses(dataset):
    class Numbers(Windows):
        def __getitem__(self, index):
            return super().__getitem__(index)[1]

    windows = Windows(dataset, SPANS)
    assert numbers_in([pickle.loads(pickle.dumps(windows.select([5, 0])))[:]]) == [7, 2]
    assert numbers_in([default_collate([windows[0], windows[1]])]) == [2, 3]
    for changed in (Numbers(dataset, SPANS), Windows(dataset, SPANS, transform=lambda item: item[1])):
        for loader in (DataLoader, torch.utils.data.DataLoader):
            assert next(iter(loader(changed, 2))).tolist() == [3, 4]


@pytest.mark.parametrize("anchors", [None, "thirds"])
def test_our_loader_splits_over_ranks_and_resumes(dataset, anchors):
    windows = Windows(dataset, SPANS, anchors, edges="drop")
    seen, state = [], None
    for rank in range(2):
        loader = DataLoader(windows, 4, shuffle=True, lanes=4, rank=rank, world_size=2)
        batches = iter(loader)
        seen += numbers_in([next(batches), next(batches)])
        state = loader.state_dict()
    rest = DataLoader(windows, 5, shuffle=True, lanes=4, **forked(1))
    rest.load_state_dict(state)
    assert sorted(seen + numbers_in(rest)) == windows.anchors.tolist()
    other = Windows(dataset, {**SPANS, "number": 1}, anchors, edges="drop")
    with pytest.raises(ConfigError, match="another view"):
        DataLoader(other, 4, shuffle=True, lanes=4).load_state_dict(state)


def test_a_small_cache_is_not_churned_by_windows_across_shards(s3_location):
    config = save_numbered(s3_location, 32 * 256, 256, width=2040)  # No logs, so all rows are one.
    total = 32 * 256 * 2048
    dataset = Dataset(config, cache_limit=total // 3)
    found = []
    for numbers, values in DataLoader(Windows(dataset, {"number": (0, 4), "payload": 3}), 32, True, lanes=4):
        assert (numbers.diff() == 1).all()
        assert np.array_equal(values.numpy(), payload(numbers[:, 3].numpy(), 2040))
        found += numbers[:, 0].tolist()
    assert sorted(found) == list(range(32 * 256 - 3))
    assert dataset.stats["bytes_downloaded"] < 1.6 * total


def test_wide_windows(folder_location):
    windows = Windows(Dataset(save_numbered(folder_location, 60, 25, width=5000)), {"payload": (0, 8)})
    expected = payload((np.arange(53)[:, None] + np.arange(8)).ravel(), 5000)
    assert np.array_equal(windows[:][0].numpy(), expected.reshape(53, 8, 5000))


def test_every_kind_of_attribute(folder_location):
    attributes = [
        ("text", "str"),
        ("points", "int16", (None,)),
        ("tag", "string", (), 2),
        ("half", "bfloat16"),
    ]
    config = DataConfig(**folder_location, dataset_name="kinds", attributes=attributes, max_object_size=64)
    with DataSaver(config) as saver:
        saver.append_log(
            "a", {"text": ["a", "", "c"], "points": [[1], [], [2, 3]], "tag": list("xyz"), "half": [1, 2, 3]}
        )
    spans = {"text": (-1, 1), "points": 1, "tag": (-1, 1), "half": (-1, 1)}
    windows = Windows(Dataset(config), spans, range(3), edges="pad")
    text, points, tag, half, _ = next(iter(torch.utils.data.DataLoader(windows, 3)))
    assert (text, tag) == ([[None, "a"], ["a", ""], ["", "c"]], [[b"", b"x"], [b"x", b"y"], [b"y", b"z"]])
    assert [None if one is None else one.tolist() for one in points] == [[], [2, 3], None]
    assert (half.dtype, half.tolist()) == (torch.bfloat16, [[0, 1], [1, 2], [2, 3]])
    assert windows[1][0] == ["a", ""]


def test_bad_arguments(dataset):
    for span in [(2, 2), (3, 1), (0, 1.5), (0, 1, 0), (0, 1, 2, 3), None, True, (0, 2**70)]:
        with pytest.raises(ConfigError, match="span of 'number'"):
            Windows(dataset, {"number": span})
    for options in [{"stride": 0}, {"edges": "clip"}, {"valid": "obs/state"}, {"transform": 1}]:
        with pytest.raises(ConfigError, match=next(iter(options))):
            Windows(dataset, SPANS, **options)
    for spans, options in [({"x": 0}, {}), (SPANS, {"anchors": "x"}), (SPANS, {"valid": "x"})]:
        with pytest.raises(UnknownNameError, match="'x'"):
            Windows(dataset, spans, **options)
    for other, spans, anchors in [
        (dataset, {}, None),
        (None, SPANS, None),
        (Dataset(dataset.config, transform=len), SPANS, None),
        (dataset.select(range(20)), SPANS, [30]),
    ]:
        with pytest.raises(ConfigError):
            Windows(other, spans, anchors)
