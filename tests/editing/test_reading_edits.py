"""Every way of reading gives the same from an edited version as from a plain dataset of its rows."""

import json

import numpy as np
import pytest

from objds import DataConfig, DataEditor, DataSaver, Mix, Packed, Reader
from objds.importers import export_data
from objds.torch import DataLoader, Dataset

ATTRIBUTES = [("n", "int64"), ("ids", "int32", (None,)), ("weights", "uint8", (None,)), ("text", "str")]
pytestmark = pytest.mark.slow


def rows_of(numbers, shift=0):
    ids = [np.arange((7 * n + shift) % 23, dtype="int32") + 100 * n + shift + 1 for n in numbers]
    weights, text = [(one % 251).astype("uint8") for one in ids], [f"é{n}" * (n % 3) for n in numbers]
    return {"n": np.array(numbers), "ids": ids, "weights": weights, "text": text}


def save(config, rows):
    with DataSaver(config) as saver:
        saver(rows)


@pytest.fixture(scope="module", params=["plain", "zlib"])
def pair(request, minio):
    """The edits empty whole shards, patch some and rewrite others, with appends before and after."""
    compressor = {"complib": "zlib", "complevel": int(request.param == "zlib")}
    options = {**minio.location(), "max_object_size": 1200, "compressor": compressor}
    config = DataConfig(
        **options, dataset_name="edited", attributes=[("n", "int64"), ("old", "int32", (None,))]
    )
    first = rows_of(range(200))
    save(config, {"n": first["n"], "old": first["ids"]})
    config, changed = config.replace(attributes=None), [3, 4, *range(100, 140), 171, 199]
    gone = [0, 5, *range(30, 90), 120, 198]
    with DataEditor(config) as edit:
        edit.rename_column("old", "ids")
        edit.add_column(ATTRIBUTES[2], first["weights"])
        edit.delete(gone)
    with DataEditor(config) as edit:
        edit.add_column(ATTRIBUTES[3], [text for n, text in enumerate(first["text"]) if n not in gone])
    save(config, rows_of(range(200, 240)))
    kept = [n for n in range(240) if n not in gone]
    changed = [n for n in (*changed, 210) if n in kept]
    with DataEditor(config) as edit:
        edit.update([kept.index(n) for n in changed], rows_of(changed, 5))
    rows = [rows_of([n], 5 * (n in changed)) for n in kept]
    plain = DataConfig(**options, dataset_name="plain", attributes=ATTRIBUTES)
    save(plain, {name: [row[name][0] for row in rows] for name in rows[0]})
    return config, plain


def listed(batch):
    return {name: [np.asarray(one).tolist() for one in values] for name, values in batch.items()}


def drawn(stream):
    """The rows of one epoch, sorted."""
    with stream:
        batches = [next(stream) for _ in range(stream.steps_per_epoch)]
    rows = [
        row
        for batch, mask in batches
        for *row, real in zip(*listed(batch).values(), mask, strict=True)
        if real
    ]
    return sorted(rows)


MODES = pytest.mark.parametrize("mode", [{}, {"index": True}], ids=["cached", "index"])


@MODES
def test_packs(pair, mode):
    with Reader(pair[0], **mode) as edited, Reader(pair[1]) as plain:
        ours, theirs = (Packed(one, "ids", 16, eos=0) for one in (edited, plain))
        assert listed(ours[:]) == listed(theirs[:])
        assert drawn(ours.batches(8, "ordered")) == drawn(theirs.batches(8, "ordered"))
        fitted = Packed(edited, "ids", 16, method="best_fit")[:]
        tokens = fitted["input_ids"][fitted["input_ids"] > 0]
        assert sorted(tokens.tolist()) == sorted(np.concatenate(plain[:]["ids"]).tolist())
        assert (fitted["weights"] == fitted["input_ids"] % 251).all()


@MODES
def test_streams_budgets_and_mixes(pair, mode):
    with Reader(pair[0], **mode) as edited, Reader(pair[1]) as plain:
        rows = drawn(plain.batches(16, "ordered"))
        assert drawn(edited.batches(16, "ordered")) == rows
        assert drawn(edited.batches(max_tokens=200, length="ids")) == rows
        assert drawn(Mix({"a": edited, "b": plain}).batches(len(plain))) == sorted(rows * 2)
        fixed = {name: one.with_options(columns=["n"]) for name, one in (("a", edited), ("b", plain))}
        assert drawn(Mix(fixed).batches(len(plain))) == sorted([row[:1] for row in rows] * 2)
        packs = {name: Packed(one, "ids", 16) for name, one in (("a", edited), ("b", plain))}
        once = drawn(packs["b"].batches(8, "ordered"))
        assert drawn(Mix(packs).batches(len(once))) == sorted(once * 2)


def test_a_shuffled_loader_with_a_small_cache(pair):
    with Dataset(pair[0], columns=["n"], cache_limit=60_000) as edited, Reader(pair[1]) as plain:
        loader = DataLoader(edited, 8, shuffle=True, lanes=2)
        assert sorted(n for (batch,) in loader for n in batch.tolist()) == plain[:]["n"].tolist()


@pytest.mark.filterwarnings("ignore:The file leaves out the breaks")
def test_looking_and_exporting(pair, tmp_path):
    with Reader(pair[0]) as edited, Reader(pair[1]) as plain:
        assert json.dumps(edited.describe()) == json.dumps(plain.describe())
        assert edited.lengths("text").tolist() == plain.lengths("text").tolist()
        assert "é239" in edited.show(len(edited))._repr_html_()
    for name, config in zip("ab", pair, strict=True):
        export_data(config, tmp_path / f"{name}.jsonl")
    assert (tmp_path / "a.jsonl").read_text() == (tmp_path / "b.jsonl").read_text()
