"""Source x batcher x loader x storage, against a plain model.

Every pair of choices is run. OBJDS_ALL_COMBINATIONS=1 runs the whole product.
"""

import multiprocessing
import os
import random
import warnings
from collections import Counter
from functools import partial
from itertools import combinations, islice, product

import numpy as np
import pytest
import torch

import objds
import objds.torch
from objds.errors import ConfigError
from objds.fetching.storage import RowStorage
from objds.torch import BatchSampler, DataLoader, pad_collate
from tests.support.combinations import SOURCES, Kinds, storages
from tests.support.numbered import joined

BATCH_SIZE, MAX_TOKENS, MAX_ROWS = 6, 48, 9
BATCHERS = ["size", "weights", "groups", "groups weights", "budget", "budget weights", "budget groups"]
STORAGES = ["plain", "edited", "linked", "index", "edited index"]
NUMPY = Kinds(objds.Reader, objds.Windows, objds.Packed, objds.Mix, objds.Crops)
TORCH = Kinds(
    objds.torch.Dataset, objds.torch.Windows, objds.torch.Packed, objds.torch.Mix, objds.torch.Crops
)


def weight_of(index):
    return index % 3


def options_of(batcher, case):
    options = {"seed": 5}
    if "budget" in batcher:
        options |= {"max_tokens": MAX_TOKENS, "length": "tokens", "max_rows": MAX_ROWS}
    else:
        options["batch_size"] = BATCH_SIZE
    if "groups" in batcher:
        options["group_by"] = case.groups or "group"
    if "weights" in batcher:
        options["weights"] = weight_of(np.arange(len(case.source)))
    return options


def items_in(batch, mask=None):
    """The real items of a batch, as dicts of lists and numbers."""
    columns = {}
    for name, column in batch.items():
        if isinstance(column, tuple):  # Padded
            column = [values[:length] for values, length in zip(*column, strict=True)]
        columns[name] = [one.tolist() for one in column] if isinstance(column, list) else column.tolist()
    items = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return items if mask is None else [item for item, real in zip(items, mask.tolist(), strict=True) if real]


# Each of these gives what holds the state, and an iterator over the items of each step to the end of the epoch.


def ours(source, options, **more):
    loader = DataLoader(source, shuffle=True, with_mask=True, collate_fn=pad_collate, **options, **more)

    def steps():
        for batch, mask in loader:
            yield items_in(batch, mask)

    return loader, steps()


def torchs(source, options):
    sampler = BatchSampler(source, shuffle=True, **options)

    def steps():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in torch.utils.data.DataLoader(source, batch_sampler=sampler, collate_fn=pad_collate):
                is_repeat = any("no row left" in str(one.message) for one in caught)
                yield [] if is_repeat else items_in(batch)

    return sampler, steps()


def _one_epoch(stream, items):
    with stream:
        while not stream.state_dict()["epoch"]:
            yield items(*next(stream))


def stream(source, options):
    batches = source.batches(mode="epochs", **options)
    return batches, _one_epoch(batches, items_in)


def jax(source, options):
    import objds.jax

    def items(batch, mask):
        batch, mask = {name: np.asarray(one) for name, one in batch.items()}, np.asarray(mask)
        if mask.ndim == 1:
            return items_in(batch, mask)
        return items_in(batch | {"tokens": (batch["tokens"], mask.sum(1))}, mask.any(1))

    names = [name for name in source.column_names if name != "tokens" or "max_tokens" in options]
    batches = objds.jax.batches(source, mode="epochs", like=dict.fromkeys(names, 0), **options)
    return batches, _one_epoch(batches, items)


LOADERS = {
    "ours": (TORCH, ours),
    "torch's": (TORCH, torchs),
    "workers": (TORCH, partial(ours, num_workers=2, multiprocessing_context="fork")),
    "stream": (NUMPY, stream),
    "jax": (NUMPY, jax),
}


def refusal_of(source, batcher):
    """What is said of a combination that makes no sense."""
    if "weights" in batcher and "mix" in source:
        return "rows of one dataset"
    if "budget" in batcher and source.endswith(("windows", "crops", "packs", "concat", "best_fit")):
        return "take a batch_size"
    return None


def every_pair(everything):
    """A few combinations, among which each pair of choices occurs."""

    def pairs(one):
        return set(combinations(enumerate(one), 2))

    left = {one: pairs(one) for one in random.Random(0).sample(everything, len(everything))}
    chosen = []
    while new := left[best := max(left, key=lambda one: len(left[one]))]:
        chosen.append(best)
        left = {one: its - new for one, its in left.items()}
    return sorted(chosen)


SENSIBLE = [one for one in product(SOURCES, BATCHERS, LOADERS, STORAGES) if not refusal_of(*one[:2])]
CHOSEN = SENSIBLE if os.environ.get("OBJDS_ALL_COMBINATIONS") else every_pair(SENSIBLE)


@pytest.fixture(scope="module")
def stored(minio, tmp_path_factory):
    return storages(minio, tmp_path_factory.mktemp("lab"))


def counting(patch, kind, method, counts):
    """Counts the calls on the objects for which `counts` holds, in this process and its workers."""
    calls, original = multiprocessing.get_context("fork").Value("i"), getattr(kind, method)

    def counted(self, *arguments):
        with calls.get_lock():
            calls.value += counts(self)
        return original(self, *arguments)

    patch.setattr(kind, method, counted)
    return calls


def check_epoch(case, batcher, parts):
    counts = Counter(parts)
    assert counts.keys() <= case.epoch.keys()
    if "weights" in batcher:
        weights = weight_of(np.arange(len(case.parts)))
        drawn = np.array([counts[part] for part in case.parts])
        assert not drawn[weights == 0].any()
        assert abs(drawn - weights / weights.mean()).max() < 2
        assert abs(drawn.sum() - len(drawn)) <= 3
    else:
        assert counts == case.epoch


@pytest.mark.parametrize(("source", "batcher", "loader", "storage"), CHOSEN)
def test_an_epoch_and_a_resume_on_more_ranks(stored, source, batcher, loader, storage):
    kinds, load = LOADERS[loader]
    case = SOURCES[source](kinds, *stored[storage])
    options = options_of(batcher, case)

    def parts_in(batch):
        if "groups" in batcher:
            assert len(set(map(case.group_of, batch))) <= 1
        if "budget" in batcher:
            assert len(batch) <= MAX_ROWS
            assert all(len(batch) * len(item["tokens"]) <= MAX_TOKENS for item in batch)
        else:
            assert len(batch) <= BATCH_SIZE
        return joined(map(case.parts_of, batch))

    alone = list(map(parts_in, load(case.source, options)[1]))
    check_epoch(case, batcher, joined(alone))

    # No item is gathered by itself, and from the cache several batches are gathered at once.
    _, steps = load(case.source, options)
    with pytest.MonkeyPatch.context() as patch:
        gathers = counting(patch, type(case.source), "gather", lambda one: one.nesting == case.source.nesting)
        reads = counting(patch, RowStorage, "backend", lambda _: True)
        assert list(map(parts_in, steps)) == alone
    is_joined = loader in ("ours", "stream", "jax") and "index" not in storage
    assert 0 < gathers.value <= (4 + len(alone) // 4 if is_joined else len(alone) + 3 * (kinds is NUMPY))
    assert 0 < reads.value <= gathers.value * len(case.source.storages) * (8 if "windows" in source else 5)

    taken, states, before = len(alone) // 5, [], []
    for rank in range(2):
        holder, steps = load(case.source, options | {"rank": rank, "world_size": 2})
        before += map(parts_in, islice(steps, taken))
        states.append(holder.state_dict())
        steps.close()
    assert states[0] == states[1]
    assert Counter(joined(before)) == Counter(joined(alone[: 2 * taken]))

    after, reopened = [], SOURCES[source](kinds, *stored[storage]).source
    for rank in range(3):
        holder, steps = load(reopened, options | {"rank": rank, "world_size": 3})
        holder.load_state_dict(states[0])
        after.append(list(map(parts_in, steps)))
    assert len(set(map(len, after))) == 1
    for step, batches in enumerate(zip(*after, strict=True)):
        assert Counter(joined(batches)) == Counter(joined(alone[2 * taken + 3 * step :][:3]))
    assert len(after[0]) == -(-(len(alone) - 2 * taken) // 3)


@pytest.mark.parametrize(
    ("source", "batcher"), [one for one in product(SOURCES, BATCHERS) if refusal_of(*one)]
)
def test_what_makes_no_sense_is_refused(stored, source, batcher):
    for kinds, load in (LOADERS["ours"], LOADERS["stream"]):
        case = SOURCES[source](kinds, *stored["plain"])
        with pytest.raises(ConfigError, match=refusal_of(source, batcher)):
            load(case.source, options_of(batcher, case))
