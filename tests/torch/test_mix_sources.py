"""What a mix makes of its sources' items: windows, packs, decoders, transforms and rows of any length."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest
import torch

from objds import DataConfig, DataEditor, DataSaver, ImageDecoder
from objds.errors import ConfigError, SchemaError
from objds.torch import DataLoader, Dataset, Mix, Packed, Windows, pad_collate
from tests.support.logs import save_logs
from tests.support.mixes import APART, opened, save_sources
from tests.support.photos import save_photos


def save(location, name, attributes, values):
    config = DataConfig(**location, dataset_name=name, attributes=attributes)
    with DataSaver(config) as saver:
        saver(values)
    return config


def save_texts(location, name, token):
    documents = [[token] * (1 + row % 7) for row in range(40)]
    return save(location, name, [("input_ids", "int64", (None,))], {"input_ids": documents})


def assert_batches_are_the_sources_items(mix, **options):
    loader = DataLoader(mix, 6, True, **options)
    for step, batch in enumerate(islice(loader, 4)):
        places = mix.locate(loader.indices_at(step))
        wanted = torch.utils.data.default_collate([mix.sources[name][index] for name, index in places])
        assert batch.pop("mix_source").tolist() == [list(mix.sources).index(name) for name, _ in places]
        torch.testing.assert_close(batch, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"num_threads": 2}])
def test_views_windows_and_packs(folder_location, options):
    logs = Dataset(save_logs(folder_location, [10] * 8), as_dict=True, with_index=True)
    views = {"early": logs.select(range(30)), "late": logs.select(range(50, 80))}
    windows = {name: Windows(view, {"obs/*": (-1, 2), "number": 0}) for name, view in views.items()}
    texts = {name: Dataset(save_texts(folder_location, name, at + 1)) for at, name in enumerate(views)}
    packs = {name: Packed(one, "input_ids", 16) for name, one in texts.items()}
    for sources in (views, windows, packs):
        assert_batches_are_the_sources_items(Mix(sources, {"early": 2, "late": 1}, 50, True), **options)


@pytest.mark.parametrize("index", [False, True])
def test_edited_sources(folder_location, index):
    configs = save_sources(folder_location, {"cut": 60, "patched": 40})
    wanted = {}
    for name, config in configs.items():
        numbers = Dataset(config)[:][0].numpy()
        wanted |= {number: -number for number in numbers.tolist()}
        with DataEditor(config) as edit:
            edit.add_column(("negated", "int64", ()), -numbers)
            if name == "cut":
                edit.delete([0, 17])
                del wanted[0], wanted[17]
            else:
                edit.update([3], {"negated": [7]})
                wanted[APART + 3] = 7
    batches = DataLoader(Mix(opened(configs, index=index, columns=["number", "negated"])), 8, True)
    pairs = [tuple(pair) for batch in batches for pair in torch.stack(batch, 1).tolist()]
    assert sorted(pairs) == sorted(wanted.items())


def test_each_source_keeps_its_transform(folder_location):
    sources = opened(save_sources(folder_location, {"web": 30, "code": 30}), as_dict=True)
    sources["code"] = sources["code"].with_options(transform=lambda row: row | {"number": -row["number"]})
    mix = Mix(sources, with_source=True)
    assert_batches_are_the_sources_items(mix)
    assert (mix[31]["number"], mix[31]["mix_source"]) == (-APART - 1, 1)


def test_rows_of_any_length(folder_location):
    sources = {
        name: Dataset(save_texts(folder_location, name, at + 1), as_dict=True) for at, name in enumerate("ab")
    }
    mix = pickle.loads(pickle.dumps(Mix(sources, with_source=True)))
    loader = DataLoader(mix, 80, True, collate_fn=pad_collate)
    (batch,) = loader
    tokens, lengths = batch["input_ids"]
    wanted = [len(sources[name][index]["input_ids"]) for name, index in mix.locate(loader.indices_at(0, 0))]
    assert lengths.tolist() == wanted
    assert (tokens.sum(1) == (batch["mix_source"] + 1) * lengths).all()


def test_augmentation_is_the_same_after_a_resume_on_other_ranks(folder_location):
    config = save_photos(folder_location, 12)
    decoders = [ImageDecoder((16, 16), crop="random", flip=flip) for flip in (True, False)]
    mix = Mix({str(at): Dataset(config, decode={"image": one}) for at, one in enumerate(decoders)}, length=48)

    def pixels(batches):
        return sorted(image.numpy().tobytes() for batch in batches for image in batch[0])

    loader = DataLoader(mix, 8, True)
    batches = iter(loader)
    first, state, rest = [next(batches)], loader.state_dict(), list(batches)
    assert len(set(pixels(first + rest))) == 48
    ranks = [DataLoader(mix, 5, True, rank=rank, world_size=2) for rank in range(2)]
    for one in ranks:
        one.load_state_dict(state)
    assert pixels(batch for one in ranks for batch in one) == pixels(rest)


def test_differing_attributes_are_refused_by_name(folder_location):
    x, y = ("x", "int64", ()), ("y", "float32", ())
    values = {"x": np.arange(4), "y": np.arange(4) / 2}
    first = Dataset(save(folder_location, "first", [x, y], values))
    swapped = Dataset(save(folder_location, "swapped", [y, x], values))
    assert [one.item() for one in Mix({"a": first, "b": swapped})[7]] == [3, 1.5]
    narrow = Dataset(save(folder_location, "narrow", [("x", "int32", ()), y], values))
    with pytest.raises(SchemaError, match=r"'a' and 'b' differ in \['x'\].*int64.*int32"):
        Mix({"a": first, "b": narrow})
    with pytest.raises(SchemaError, match=r"\['y'\].*no such attribute"):
        Mix({"a": first, "b": first.with_options(columns=["x"])})
    with pytest.raises(ConfigError, match="as_dict"):
        Mix({"a": first, "b": Dataset(first.config, as_dict=True)})


def test_classes_are_joined_by_name(folder_location, tmp_path):
    def labelled(name, classes):
        (tmp_path / "classes.json").write_text(json.dumps(classes))
        config = DataConfig(**folder_location, dataset_name=name, attributes=[("label", "int64", ())])
        with DataSaver(config) as saver:
            saver({"label": np.arange(2)})
            saver({"classes.json": str(tmp_path / "classes.json")}, filetype=True)
        return Dataset(config)

    sources = {"a": labelled("a", ["cat", "dog"]), "b": labelled("b", ["dog", "eel"])}
    for mix in (Mix(sources), Mix({"a": sources["a"], "inner": Mix({"b": sources["b"]})})):
        ((labels,),) = DataLoader(mix, 4)
        assert [mix.classes[one] for one in labels] == ["cat", "dog", "dog", "eel"]
    ((labels,),) = DataLoader(Mix(sources, join_classes=False), 4)
    assert labels.tolist() == [0, 1, 0, 1]
