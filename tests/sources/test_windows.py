"""Windows over a Reader: their spans, masks and draws, and streams of them and of transformed rows."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import objds.torch
from objds import Reader, Windows
from objds.errors import ConfigError
from tests.support.numbered import joined
from tests.support.saving import epoch_of, one_epoch, save_columns

LOGS = [40, 4, 100, 16]
LOG_OF = np.arange(len(LOGS)).repeat(LOGS)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    columns = {"obs/number": np.arange(sum(LOGS), dtype="int32"), "task": (LOG_OF % 2).astype("uint8")}
    location = {"endpoint": str(tmp_path_factory.mktemp("store"))}
    return save_columns(location, columns, logs=LOGS, max_object_size=150)


def fitting(*offsets):
    return [
        row
        for row, log in enumerate(LOG_OF)
        if all(0 <= row + one < len(LOG_OF) and LOG_OF[row + one] == log for one in offsets)
    ]


@pytest.mark.parametrize("offsets", [[-10, 0, 5], [3, -2, 3], [-1, 0], [2]])
def test_offsets_give_just_those_rows_in_that_order(config, offsets):
    windows = Windows(Reader(config), {"obs/number": {"offsets": offsets}})
    assert windows[:]["obs/number"].tolist() == [[row + one for one in offsets] for row in fitting(*offsets)]


def test_a_bare_list_is_refused_with_both_spellings(config):
    with pytest.raises(ConfigError, match=r"tuple \(start, stop\).*\{'offsets': \[-1, 0\]\}"):
        Windows(Reader(config), {"obs/number": [-1, 0]})


def test_two_spans_of_one_attribute_have_a_mask_each(config):
    spans = {"obs/*": (-2, 0), "future": {"attribute": "obs/number", "offsets": range(1, 4)}, "task": 0}
    windows = Windows(Reader(config), spans, edges="repeat", masks="each")
    assert {name: one.tolist() for name, one in windows[41].items()} == {
        "obs/number": [40, 40],
        "future": [42, 43, 43],
        "task": 1,
        "obs/number_mask": [False, True],
        "future_mask": [True, True, False],
        "task_mask": True,
    }


def test_per_log_draws_as_many_of_each_log_anew_in_each_epoch(config):
    windows = Windows(Reader(config), {"obs/number": (0, 6)}, per_log=4)
    with windows.batches(5, "epochs") as stream:
        epochs = [np.concatenate([one["obs/number"] for one in epoch_of(stream)]) for _ in range(250)]
    for epoch in epochs:
        assert Counter(LOG_OF[epoch[:, 0]].tolist()) == {0: 4, 2: 4, 3: 4}
        assert (epoch == epoch[:, :1] + np.arange(6)).all()
    counts = Counter(joined(epoch[:, 0].tolist() for epoch in epochs))
    assert sorted(counts) == fitting(5)
    assert [counts[row] for row in range(144, 155)] == pytest.approx([250 * 4 / 11] * 11, rel=0.35)


def test_drawn_windows_resume_on_other_ranks_and_are_named_by_the_loader(config):
    dataset = objds.torch.Dataset(config)
    windows = objds.torch.Windows(dataset, {"obs/number": 0}, per_log=6)
    whole = objds.torch.DataLoader(windows, 4, shuffle=True)
    named = [sorted(whole.indices_at(step)) for step in range(6)]
    steps = iter(whole)
    first, state, rest = next(steps), whole.state_dict(), [sorted(one.tolist()) for (one,) in steps]
    assert [sorted(first[0].tolist()), *rest] == named
    ranks = [objds.torch.DataLoader(windows, 2, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    assert [sorted([*a.tolist(), *b.tolist()]) for (a,), (b,) in zip(*ranks, strict=True)] == rest


def test_drawn_windows_are_grouped_by_what_their_logs_share(config):
    batches = one_epoch(Windows(Reader(config), {"task": 0}, per_log=6), 4, group_by="task")
    assert sorted(one["task"].tolist() for one in batches) == [[0] * 4] * 3 + [[1] * 4] * 3


def test_jax_nests_windows_and_has_their_functional_form(config):
    import jax

    import objds.jax

    with objds.jax.batches(Windows(Reader(config), {"obs/*": (-1, 2)}), 8, "ordered") as stream:
        init, next_batch, release = stream.functional()
        _, (batch, _) = jax.jit(next_batch)(init())
        assert batch["obs"]["number"].tolist() == [[row - 1, row, row + 1] for row in range(1, 9)]
        assert next(stream)[0]["obs"]["number"].tolist() == batch["obs"]["number"].tolist()
        release()


def noisy(row, rng):
    return {"twice": 2 * row["obs/number"], "noise": np.float32(rng.random())}


@pytest.mark.parametrize("kind", ["rows", "windows"])
@pytest.mark.parametrize("framework", ["numpy", "jax"])
def test_a_stream_transforms_rows_alike_on_any_ranks(config, kind, framework):
    import objds.jax

    if kind == "rows":
        source = Reader(config, transform=noisy)
    else:
        source = Windows(Reader(config), {"obs/number": 0}, transform=noisy)
    batches = objds.jax.batches if framework == "jax" else type(source).batches

    def noise_by_row(size, **options):
        with batches(source, size, **options) as stream:
            taken = [batch for batch, _ in islice(stream, 10)]
        return {
            pair for one in taken for pair in zip(one["twice"].tolist(), one["noise"].tolist(), strict=True)
        }

    alone = noise_by_row(16)
    assert sorted(twice for twice, _ in alone) == list(range(0, 320, 2))
    assert len({noise for _, noise in alone}) == 160
    assert noise_by_row(8, rank=0, world_size=2) | noise_by_row(8, rank=1, world_size=2) == alone
