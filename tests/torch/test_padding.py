"""Variable-length rows through torch's loader, as lists and padded."""

import copy
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import objds
from objds.errors import ConfigError, DataError
from objds.torch import Dataset, pad_collate, tensors
from objds.torch.padding import Padded
from tests.support.children import forked

LENGTHS = [3, 0, 5, 1, 0, 0, 2, 2, 70_000, 4]  # In pairs: uneven, empty, even, and too large for a pipe.
ROWS = {
    "tokens": [torch.arange(1, n + 1) for n in LENGTHS],
    "points": [torch.full((n % 9, 3), n % 9, dtype=torch.bfloat16) for n in LENGTHS],
    "grid": [torch.ones(2, n % 4, n % 3, dtype=torch.int16) for n in LENGTHS],
    "text": ["é" * (n % 7) for n in LENGTHS],
    "meta": [{"n": [n]} for n in LENGTHS],
    "label": torch.arange(10),
}
ATTRIBUTES = [
    ("tokens", "int64", (None,)),
    ("points", "bfloat16", (None, 3)),
    ("grid", "int16", (2, None, None)),
    ("text", "str", ()),
    ("meta", "json", ()),
    ("label", "int64", ()),
]


def save(location, **options):
    config = objds.DataConfig(
        **location, dataset_name="d", attributes=ATTRIBUTES, max_object_size=900, **options
    )
    with objds.DataSaver(config) as saver:
        saver(ROWS)
    return config


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save({"endpoint": tmp_path_factory.mktemp("store")})


@pytest.fixture(scope="module")
def compressed(minio):
    return save(minio.location(), compressor={"complib": "zlib"})


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), list(map(plain, value))) if isinstance(value, list | tuple) else value


def listed(start):
    return {name: column[start : start + 2] for name, column in ROWS.items()}


def padded(start, value=0):
    batch = listed(start)
    for name in ("tokens", "points"):
        batch[name] = Padded(
            pad_sequence(batch[name], True, value), torch.tensor(list(map(len, batch[name])))
        )
    sizes = torch.tensor([grid.shape[1:] for grid in batch["grid"]])
    grids = torch.full((2, 2, *sizes.max(0).values), value, dtype=torch.int16)
    for grid, (height, width) in zip(grids, sizes, strict=True):
        grid[:, :height, :width] = 1
    return {**batch, "grid": Padded(grids, sizes)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("stored", ["config", "compressed"])
def test_batches_as_lists_and_padded(request, stored, index, workers):
    with Dataset(request.getfixturevalue(stored), index=index, as_dict=True) as dataset:
        for collate, expected in [(None, listed), (pad_collate, padded)]:
            batches = list(DataLoader(dataset, 2, collate_fn=collate, num_workers=workers))
            assert plain(batches) == plain([expected(start) for start in range(0, 10, 2)])


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("value", [0, -100])
def test_a_list_of_rows_collates_like_the_loaders_batch(config, as_dict, value):
    dataset = Dataset(config, as_dict=as_dict)
    form = dict if as_dict else lambda batch: list(batch.values())
    for start in range(0, 8, 2):
        for rows in ([dataset[start], dataset[start + 1]], dataset.__getitems__([start, start + 1])):
            assert plain(pad_collate(rows, value=value)) == plain(form(padded(start, value)))
            assert plain(default_collate(rows)) == plain(form(listed(start)))


def test_objds_loader_pads_too(config):
    loader = objds.torch.DataLoader(Dataset(config, as_dict=True), 2, shuffle=False, collate_fn=pad_collate)
    assert plain(next(iter(loader))) == plain(padded(0))


def test_padding_makes_no_tensor_for_a_row(config, monkeypatch):
    monkeypatch.delattr(tensors, "_split")
    monkeypatch.delattr(objds.torch.collate, "make_row")
    dataset = Dataset(config, columns=["tokens", "points"])
    (tokens, lengths), (points, _) = pad_collate(dataset.__getitems__([0, 3]), value={0: -1})
    assert (tokens.tolist(), lengths.tolist()) == ([[1, 2, 3], [1, -1, -1]], [3, 1])
    assert not points[1, 1:].any()


def _change(how, rows):
    (tokens,) = batch = default_collate(rows)
    how(tokens)
    return batch


@pytest.mark.parametrize(
    "how",
    [
        lambda tokens: tokens[0].neg_(),
        lambda tokens: tokens[2].unsqueeze_(0),
        lambda tokens: tokens[2].set_(torch.zeros(5, dtype=torch.int64)),
        lambda tokens: tokens.reverse(),
        lambda tokens: tokens.pop(),
    ],
)
def test_what_a_collate_changes_in_a_worker_arrives(config, how):
    dataset = Dataset(config, columns=["tokens"]).select(range(3))
    expected = [row.clone() for row in ROWS["tokens"][:3]]
    how(expected)
    (batch,) = DataLoader(dataset, 3, collate_fn=partial(_change, how), **forked(1))
    assert plain(batch) == plain([expected])


@pytest.mark.parametrize("as_dict", [False, True])
def test_a_collate_may_copy_its_batch_in_a_worker(config, as_dict):
    def collate(rows):
        batches = default_collate(rows), pad_collate(rows)
        columns = [batch["tokens" if as_dict else 0] for batch in batches]
        return [how(one) for one in (*batches, *columns) for how in (copy.copy, copy.deepcopy)]

    dataset = Dataset(config, as_dict=as_dict).select(range(2))
    arrived, expected = (list(DataLoader(dataset, 2, collate_fn=collate, **forked(n))) for n in (1, 0))
    assert plain(arrived) == plain(expected)


def test_rows_that_a_transform_built_are_padded_even_when_equally_long(config):
    def transform(row):
        return {"ids": row["tokens"] * 2, "text": row["text"], "meta": row["meta"], "n": int(row["label"])}

    dataset = Dataset(config, as_dict=True, transform=transform)
    batch = pad_collate(dataset.__getitems__([6, 7]))
    assert plain(batch["ids"]) == plain(Padded(torch.tensor([[2, 4], [2, 4]]), torch.tensor([2, 2])))
    assert (batch["text"], batch["meta"], batch["n"].tolist()) == (["éé"] * 2, [{"n": [2]}] * 2, [6, 7])


def test_other_peoples_rows():
    values, lengths = pad_collate([np.array([1]), np.array([2, 3])], value=9)
    assert (values.tolist(), lengths.tolist()) == ([[1, 9], [2, 3]], [1, 2])
    Row = namedtuple("Row", "sound image")
    batch = pad_collate([Row(torch.ones(2, n), torch.ones(4)) for n in (1, 3)], dims={0: -1})
    assert (batch.sound.values.shape, batch.sound.lengths.tolist(), batch.image.shape) == (
        (2, 2, 3),
        [1, 3],
        (2, 4),
    )
    assert pad_collate([{"ids": [1]}, {"ids": [2, 3]}], dims={"ids": 0})["ids"].values.tolist() == [
        [1, 0],
        [2, 3],
    ]


def test_images_are_padded_in_height_and_width(folder_location):
    config = objds.DataConfig(**folder_location, dataset_name="d", attributes=[("image", "image", ())])
    with objds.DataSaver(config) as saver:
        saver(
            {"image": [Image.new("RGB", (2, 3), "white"), Image.new("RGB", (4, 1)), Image.new("L", (1, 1))]}
        )
    dataset = Dataset(config)
    ((values, sizes),) = pad_collate(dataset.__getitems__([0, 1]))
    assert (values.shape, sizes.tolist(), int(values.sum())) == ((2, 3, 4, 3), [[3, 2], [1, 4]], 255 * 18)
    assert type(dataset[:][0]) is list
    with pytest.raises(DataError, match="row 2 is"):
        pad_collate(dataset.__getitems__([0, 1, 2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": 0.5}, "no torch.int64 value"),
        ({"value": "pad"}, "no torch.int64 value"),
        ({"value": {"grid": 2**20}}, "no torch.int16 value"),
        ({"value": {"token": 1}}, "names 'token'"),
        ({"dims": {"token": 0}}, "names 'token'"),
        ({"dims": {"tokens": 1}}, "it has 1"),
        ({"dims": {"text": 0}}, "not numbers"),
        ({"dims": 0}, "dims is a dict"),
    ],
)
def test_bad_options_are_refused(config, options, message):
    with pytest.raises(ConfigError, match=message):
        pad_collate(Dataset(config, as_dict=True).__getitems__([0, 1]), **options)


def test_a_fill_that_would_wrap_around_is_refused():
    with pytest.raises(ConfigError, match="uint8"):
        pad_collate([torch.ones(1, dtype=torch.uint8)], value=-1)
