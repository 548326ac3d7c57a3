"""Every kind of state that e5f12ec saves, and the batches that it gave after each. Only public names are used."""

import os
import random
import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import objds
from objds import DataConfig, DataEditor, DataSaver, ImageDecoder, Reader
from objds.torch import BatchSampler, DataLoader, Dataset, Mix, Packed, Windows
from tests.format.e5f12ec.files import plain

STEPS_BEFORE = 3
LONGEST_DOCUMENT = 24
DRAWN = ("note", "row_draw", "batch_draw")


class Cluster(NamedTuple):
    ranks: int
    ranks_per_node: int
    batch_size: int
    recorded_ranks: tuple
    """One of each node, and the last, which a short step leaves without rows."""


ONE, NODES, RESHAPED = Cluster(1, 1, 7, (0,)), Cluster(4, 2, 3, (0, 3)), Cluster(3, 3, 5, (2,))
SCENARIOS = {"one rank": (ONE, ONE), "two nodes": (NODES, NODES), "reshaped": (NODES, RESHAPED)}
"""Where a state is saved, and where it resumes."""


def write_datasets(store):
    for name, first, logs in [("a", 0, [31, 9, 24, 5, 40, 22]), ("b", 1000, [30, 23]), ("c", 2000, [37])]:
        _save_logs(store, name, first, logs)
    _save_logs(store, "grown", 3000, [40, 33])
    _save_logs(store, "grown", 3073, [21])
    _save_logs(store, "holed", 4000, [45, 50])
    with DataEditor(DataConfig(store, dataset_name="holed")) as edit:
        edit.delete([0, 7, 8, 9, 44, 60, 94])
        edit.update([3], {"label": [2]})
    with DataEditor(DataConfig(store, dataset_name="holed")) as edit:
        edit.add_column(("extra", "int8", ()), np.zeros(88, "i1"))
    for name, rows, compressor in [("large", 520, None), ("cached", 160, {"complib": "zlib"})]:
        columns = {"number": ("int64", (), np.arange(rows)), "note": ("bytes", (), [b""] * rows)}
        _save(store, name, 128, columns, compressor=compressor)
    for name, first, count in [("documents", 0, 520), ("code", 600, 130), ("holed-documents", 800, 130)]:
        lengths = np.random.default_rng(first).geometric(0.14, count).clip(1, LONGEST_DOCUMENT)
        tokens = [LONGEST_DOCUMENT * (first + row) + np.arange(length) for row, length in enumerate(lengths)]
        columns = {"number": ("int64", (), first + np.arange(count)), "input_ids": ("int32", (None,), tokens)}
        _save(store, name, 900, columns)
    with DataEditor(DataConfig(store, dataset_name="holed-documents")) as edit:
        edit.delete([2, 50, 51])
        edit.update([9], {"input_ids": [LONGEST_DOCUMENT * 809 + np.arange(20)]})
    ramps = np.stack([*np.mgrid[:128:4, :128:4], np.zeros((32, 32))], axis=-1).astype("u1")
    _save(
        store, "photos", 900, {"number": ("int64", (), np.arange(40)), "photo": ("image", (), [ramps] * 40)}
    )


def _save(store, name, shard_bytes, columns, **options):
    attributes = [(column, kind, shape) for column, (kind, shape, _) in columns.items()]
    with DataSaver(
        DataConfig(store, dataset_name=name, attributes=attributes, max_object_size=shard_bytes, **options)
    ) as saver:
        saver({column: values for column, (_, _, values) in columns.items()})


def _save_logs(store, name, first, lengths):
    attributes = [
        ("number", "int64", ()),
        ("label", "int8", ()),
        ("note", "bytes", ()),
        ("map", "uint8", (4, 4)),
    ]
    with DataSaver(DataConfig(store, dataset_name=name, attributes=attributes, max_object_size=250)) as saver:
        for length in lengths:
            numbers = np.arange(first, first + length)
            notes, maps = [b"x" * (number % 5) for number in numbers], [np.arange(16)] * length
            log = {"number": numbers, "label": numbers % 11, "note": notes, "map": maps}
            saver.append_log(f"log-{first}", log, anchors={"train": range(length - 1, -1, -2)})
            first += length


def _draw(rng):
    return int(100 * rng.random())


def _decode_note(data, rng):
    return _draw(rng)


def _transform_row(row, rng):
    return {**row, "row_draw": _draw(rng)}


def _transform_batch(batch, rng):
    return {**batch, "batch_draw": _draw(rng)}


def _draw_globally(row):
    return {
        **row,
        "row_draw": torch.tensor([torch.randint(9, ()), np.random.randint(9), random.randrange(9)]),
    }


def _collate_lists(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


class Open(NamedTuple):
    """Opens the datasets, for torch or for streams. If `augmented`, every stage draws from its keyed generator."""

    store: object
    for_torch: bool
    augmented: bool

    def __call__(self, name, **options):
        kind = partial(Dataset, as_dict=True) if self.for_torch else Reader
        return kind(DataConfig(self.store, dataset_name=name), **options)

    def rows(self, name="a", **options):
        drawing = {"columns": ["number", "note"], "decode": {"note": _decode_note}, **self._transform()}
        return self(name, **(drawing if self.augmented else {"columns": ["number"]}) | options)

    def documents(self, name="documents"):
        return self(name, **self._transform())

    def windows(self, name="a", spans=None, view=lambda dataset: dataset, **options):
        return Windows(view(self(name)), spans or {"number": (-1, 2)}, **self._transform(), **options)

    def packs(self, name="documents", method="concat", view=lambda dataset: dataset, eos=None):
        kind = Packed if self.for_torch else objds.Packed
        return kind(view(self(name, columns=["input_ids"])), "input_ids", 16, method, eos)

    def mix(self, sources=None, **options):
        sources = sources or {name: self.rows(name) for name in "abc"}
        return (Mix if self.for_torch else objds.Mix)(sources, **options)

    def _transform(self):
        return {"transform": _transform_row} if self.augmented and self.for_torch else {}


class Case(NamedTuple):
    through: str
    """"loader", "sampler", "stream" or "jax"."""
    source: Callable
    options: dict
    saved_with: tuple = ()
    """The sources that the run had before, if they were others. Each resumed the one before it."""
    steps_before: Callable = lambda steps_per_epoch: STEPS_BEFORE


def _case(
    through, source=Open.rows, saved_with=(), steps_before=Case._field_defaults["steps_before"], **options
):
    return Case(through, source, {"seed": 5, **options}, saved_with, steps_before)


loader, sampler, stream, jax = (partial(_case, through) for through in ("loader", "sampler", "stream", "jax"))
SHARDS = {"lanes": 4, "shuffle_shards": 8}
SHUFFLED = {"shuffle": True, **SHARDS}
FEW = {"lanes": 2, "shuffle_shards": 2}
BUDGET = {"max_tokens": 48, "length": "input_ids"}
WEIGHTS = {"a": 0.5, "b": 0.3, "c": 0.2}
SCHEDULE = [(0, {"a": 1, "b": 0, "c": 0}), (15, {"a": 1, "b": 2, "c": 0}), (130, {"a": 1, "b": 1, "c": 5})]
ROW_WEIGHTS = np.arange(131) % 4


def _in_second_epoch(steps_per_epoch):
    return steps_per_epoch + 2


def _at_last_step(steps_per_epoch):
    return steps_per_epoch


def _thirds_left_out(dataset):
    return dataset.filter(lambda batch: batch["number"] % 3 > 0, columns=["number"])


def _some_documents(dataset):
    return dataset.select(np.flatnonzero(dataset.lengths("input_ids") % 3 > 0))


def _filtered(open):
    return _thirds_left_out(open.rows())


def _weighted(open, **options):
    return open.mix(**{"weights": WEIGHTS, "length": 90, **options})


def _scheduled(open):
    return _weighted(open, weights=SCHEDULE)


def _without_c(open):
    return open.mix({name: open.rows(name) for name in "ab"}, weights={"a": 1, "b": 3}, length=90)


def _with_grown(open, version=None):
    return open.mix(
        {"c": open.rows("c"), "grown": open.rows("grown", version=version)}, weights={"c": 1, "grown": 3}
    )


def _mixed_packs(open):
    packs = {
        "text": open.packs(),
        "code": open.packs("code", "best_fit"),
        "holed": open.packs("holed-documents"),
    }
    return open.mix(packs, weights={"text": 1, "code": 2, "holed": 1}, length=120)


def _best_fit(open):
    return open.packs(method="best_fit", eos=0)


def _photos(open):
    return open("photos", decode={"photo": ImageDecoder(2, crop="random", flip=True)})


_GROWN = {
    "source": lambda open: open.rows("grown"),
    "saved_with": (lambda open: open.rows("grown", version=1),),
}
_DOCUMENTS = Open.documents

CASES = {
    "unshuffled": loader(),
    "shard shuffle": loader(**SHUFFLED),
    "shard shuffle, in the second epoch": loader(**SHUFFLED, steps_before=_in_second_epoch),
    "shard shuffle, at the last step": loader(**SHUFFLED, steps_before=_at_last_step),
    "shard shuffle, by default": loader(lambda open: open.rows("large"), shuffle=True),
    "shard shuffle, of too few rows for its lanes": loader(shuffle=True),
    "shard shuffle, one shard a lane": loader(shuffle=True, lanes=4, shuffle_shards=4),
    "shard shuffle, narrowed by the cache": loader(
        lambda open: open.rows("cached", cache_limit=2500), shuffle=True, lanes=2
    ),
    "shard shuffle, index mode": loader(lambda open: open.rows(index=True, with_index=True), **SHUFFLED),
    "shard shuffle, drop_last": loader(**SHUFFLED, drop_last=True),
    "shard shuffle, with_mask": loader(**SHUFFLED, with_mask=True),
    "global shuffle": loader(shuffle="global"),
    "row weights": loader(weights=ROW_WEIGHTS, **SHARDS),
    "row weights, global": loader(weights=ROW_WEIGHTS, shuffle="global"),
    "seeded transforms": loader(
        lambda open: open.rows(transform=_draw_globally, seed_transforms=True), **SHUFFLED
    ),
    "image crops": loader(_photos, **SHUFFLED),
    "before an append": loader(**_GROWN, **SHUFFLED),
    "edited": loader(lambda open: open.rows("holed"), **SHUFFLED),
    "before an added column": loader(
        lambda open: open.rows("holed"), (lambda open: open.rows("holed", version=2),), **SHUFFLED
    ),
    "filter": loader(_filtered, **SHUFFLED),
    "filter, before an append": loader(
        lambda open: _thirds_left_out(open.rows("grown")),
        (lambda open: _thirds_left_out(open.rows("grown", version=1)),),
        **SHUFFLED,
    ),
    "select": loader(lambda open: open.rows().select(np.arange(150) * 37 % 101), **SHUFFLED),
    "select, unshuffled": loader(lambda open: open.rows().select(np.arange(60) * 37 % 101)),
    "select_logs": loader(lambda open: open.rows().select_logs(["log-0", "log-69"]), **SHUFFLED),
    "split": loader(lambda open: open.rows().split().train, **SHUFFLED),
    "split, shuffled": loader(lambda open: open.rows().split(shuffle=True, seed=2).train, **SHUFFLED),
    "split, stratified": loader(
        lambda open: open.rows().split(shuffle=True, stratify="label").train, **SHUFFLED
    ),
    "split, by log": loader(lambda open: open.rows().split(shuffle=True, by="log").train, **SHUFFLED),
    "split, stable": loader(lambda open: open.rows("holed").split(stable=True).train, **SHUFFLED),
    "a + b": loader(lambda open: open.rows() + open.rows("b"), **SHUFFLED),
    "a + b, unshuffled": loader(lambda open: open.rows("c") + open.rows("b")),
    "windows": loader(Open.windows, **SHUFFLED),
    "windows, unshuffled": loader(Open.windows),
    "windows, global": loader(Open.windows, shuffle="global"),
    "windows, padded anchors": loader(lambda open: open.windows(anchors="train", edges="pad"), **SHUFFLED),
    "windows, repeated edges": loader(
        lambda open: open.windows("b", {"number": (-4, 1, 2), "label": 1}, edges="repeat"), **SHUFFLED
    ),
    "windows, strided and valid": loader(lambda open: open.windows(stride=2, valid="label"), **SHUFFLED),
    "windows, cropped": loader(
        lambda open: open.windows("b", {"number": 0, "map": (0, 1)}, crop=(1, 2)), **SHUFFLED
    ),
    "windows, of a split": loader(lambda open: open.windows(view=lambda all: all.split().train), **SHUFFLED),
    "windows, edited": loader(lambda open: open.windows("holed"), **SHUFFLED),
    "windows, selected": loader(lambda open: open.windows().select(range(5, 100, 2)), **SHUFFLED),
    "concat packs": loader(Open.packs, **SHUFFLED),
    "concat packs, unshuffled": loader(lambda open: open.packs("code", eos=0)),
    "concat packs, of a view": loader(
        lambda open: open.packs("code", view=_some_documents), shuffle=True, **FEW
    ),
    "concat packs, edited": loader(lambda open: open.packs("holed-documents"), **SHUFFLED),
    "best-fit packs": loader(_best_fit, shuffle=True, **FEW),
    "best-fit packs, global": loader(lambda open: open.packs("code", "best_fit"), shuffle="global"),
    "best-fit packs, edited": loader(
        lambda open: open.packs("holed-documents", "best_fit"), shuffle=True, **FEW
    ),
    "max_tokens": loader(_DOCUMENTS, **BUDGET, **FEW),
    "max_tokens, in the second epoch": loader(
        lambda open: open.documents("code"), **BUDGET, steps_before=_in_second_epoch
    ),
    "max_tokens, unshuffled": loader(lambda open: open.documents("code"), **BUDGET, shuffle=False),
    "max_tokens, given lengths": loader(max_tokens=40, length=1 + np.arange(131) % 9, **FEW),
    "max_tokens, an edited view": loader(
        lambda open: _some_documents(open.documents("holed-documents")), **BUDGET
    ),
    "mix": loader(lambda open: open.mix(with_source=True), **SHUFFLED),
    "mix, unshuffled": loader(Open.mix),
    "mix, weights": loader(lambda open: open.mix(weights=WEIGHTS), **SHUFFLED),
    "mix, weights and length": loader(_weighted, **SHUFFLED),
    "mix, weights, by default": loader(_weighted, shuffle=True),
    "mix, weights, unshuffled": loader(_weighted),
    "mix, weights, global": loader(_weighted, shuffle="global"),
    "mix, weights, drop_last": loader(_weighted, **SHUFFLED, drop_last=True),
    "mix, weights, with_mask": loader(_weighted, **SHUFFLED, with_mask=True),
    "mix, weights, in the second epoch": loader(_weighted, **SHUFFLED, steps_before=_in_second_epoch),
    "mix, weights, at the last step": loader(_weighted, **SHUFFLED, steps_before=_at_last_step),
    "mix, schedule": loader(_scheduled, **SHUFFLED),
    "mix, resumed with other weights": loader(_scheduled, (_weighted,), **SHUFFLED),
    "mix, resumed with another source": loader(_weighted, (_without_c,), **SHUFFLED),
    "mix, saved after a change of weights": loader(_without_c, (_weighted, _without_c), **SHUFFLED),
    "mix, whose dropped source comes back": loader(_weighted, (_weighted, _without_c), **SHUFFLED),
    "mix, before an append": loader(_with_grown, (partial(_with_grown, version=1),), **SHUFFLED),
    "mix of views": loader(
        lambda open: _weighted(
            open, sources={"a": _filtered(open), "b": open.rows("holed"), "c": open.rows("c")}
        ),
        **SHUFFLED,
    ),
    "mix of packs": loader(_mixed_packs, **SHUFFLED),
    "mix of windows": loader(
        lambda open: _weighted(open, sources={n: open.windows(n) for n in "abc"}), **SHUFFLED
    ),
    "BatchSampler": sampler(**SHUFFLED),
    "BatchSampler, row weights": sampler(weights=ROW_WEIGHTS, **SHARDS),
    "BatchSampler, windows": sampler(Open.windows, **SHUFFLED),
    "BatchSampler, max_tokens": sampler(lambda open: open.documents("code"), **BUDGET, multiple_of=4),
    "BatchSampler, mix": sampler(_scheduled, **SHUFFLED),
    **{f"stream, {mode}": stream(mode=mode) for mode in ("random", "shuffle", "epochs", "ordered")},
    **{f"stream, {mode} on lanes": stream(mode=mode, **SHARDS) for mode in ("random", "shuffle", "epochs")},
    "stream, in the second epoch": stream(steps_before=_in_second_epoch),
    "stream, superbatch": stream(superbatch=2),
    "stream, narrowed by the cache": stream(lambda open: open.rows("cached", cache_limit=2500)),
    "stream, image crops": stream(_photos),
    "stream, filter": stream(_filtered, mode="epochs"),
    "stream, before an append": stream(**_GROWN),
    "stream, concat packs": stream(lambda open: open.packs("code")),
    "stream, best-fit packs": stream(_best_fit, mode="epochs", **FEW),
    **{
        f"stream, max_tokens, {mode}": stream(lambda open: open.documents("code"), mode=mode, **BUDGET)
        for mode in ("random", "shuffle", "epochs", "ordered")
    },
    **{
        f"stream, mix, {mode}": stream(_scheduled, mode=mode)
        for mode in ("random", "shuffle", "epochs", "ordered")
    },
    "stream, mix without weights": stream(Open.mix, **SHARDS),
    "stream, mix of packs": stream(_mixed_packs, **SHARDS),
    "jax": jax(),
    "jax, epochs in superbatches": jax(mode="epochs", superbatch=2, **SHARDS),
    "jax, mix": jax(_weighted),
    "jax, packs": jax(lambda open: open.packs("code", "best_fit")),
    "jax, max_tokens": jax(lambda open: open.documents("code"), **BUDGET, multiple_of=8),
}


class Run:
    """One rank's loader, sampler or stream."""

    def __init__(self, case, source, cluster, rank, augmented, **options):
        options |= case.options | {"rank": rank, "world_size": cluster.ranks}
        if "max_tokens" not in options:
            options["batch_size"] = cluster.batch_size
        collate = {"collate_fn": _collate_lists} if "max_tokens" in options else {}
        transform = {"batch_transform": _transform_batch} if augmented else {}
        self._environment = partial(mock.patch.dict, os.environ, LOCAL_WORLD_SIZE=str(cluster.ranks_per_node))
        self._is_endless = case.through in ("stream", "jax")
        with self._environment():
            if case.through == "loader":
                self.stateful = self._batches = DataLoader(source, **options, **collate, **transform)
            elif case.through == "sampler":
                self.stateful = BatchSampler(source, **options)
                self._batches = torch.utils.data.DataLoader(source, batch_sampler=self.stateful, **collate)
            elif case.through == "stream":
                self.stateful = self._batches = source.batches(**options, **transform)
            else:
                from objds.jax import batches

                self.stateful = self._batches = batches(source, **options)
            self.steps_per_epoch = self._batches.steps_per_epoch if self._is_endless else len(self._batches)

    def load(self, state):
        with self._environment():
            self.stateful.load_state_dict(state)
        return self

    def take(self, steps):
        """The next `steps` batches, through as many epochs as that takes."""
        taken = []
        with self._environment():
            while len(taken) < steps:
                taken += [_summary(plain(batch)) for batch in islice(self._batches, steps - len(taken))]
        return taken


def _summary(batch):
    """A pack is kept short: its documents, and a checksum of the rest."""
    if isinstance(batch, list):
        return {**_summary(batch[0]), "mask": batch[1]}
    if "position_ids" not in batch:
        return batch
    arrays = np.array([batch.pop(name) for name in ("input_ids", "labels", "position_ids")], "<i8")
    documents = [list(dict.fromkeys(pack)) for pack in (arrays[0] // LONGEST_DOCUMENT).tolist()]
    return {**batch, "documents": documents, "checksum": zlib.crc32(arrays)}


def runs(store, case, cluster, source=None, augmented=True, **options):
    """A run for each recorded rank."""
    augmented &= case.through != "jax"
    opened = (source or case.source)(Open(store, case.through in ("loader", "sampler"), augmented))
    return [Run(case, opened, cluster, rank, augmented, **options) for rank in cluster.recorded_ranks]


def record(store):
    """For each case and scenario, a `state` and each rank's `batches` after it, until well into the next epoch."""
    return {
        name: {label: _record(store, case, *where) for label, where in SCENARIOS.items()}
        for name, case in CASES.items()
    }


def _record(store, case, saved_on, resumed_on):
    state = None
    for source in case.saved_with or (case.source,):
        unbroken = runs(store, case, saved_on, source)
        for run in unbroken:
            if state is not None:
                run.load(state)
            run.take(case.steps_before(run.steps_per_epoch))
        state = unbroken[0].stateful.state_dict()
    resumed = [run.load(state) for run in runs(store, case, resumed_on)]
    steps = resumed[0].steps_per_epoch * 3 // 2
    return {"state": state, "batches": [run.take(steps) for run in resumed]}
