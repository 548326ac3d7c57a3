import re
from functools import partial

import numpy as np
import pytest
import torch

from objds import DataConfig, DataSaver, ObjdsWarning
from objds.errors import ConfigError, DataError
from objds.torch import BatchSampler, DataLoader, Dataset, Packed, pad_collate
from tests.support.documents import EOS, long_tailed, save_documents

METHODS = ["concat", "best_fit"]
flat_collate = partial(pad_collate, flat=True)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return save_documents({"endpoint": tmp_path_factory.mktemp("store")}, long_tailed(400, 10), 900)


def rows_of(batches):
    return sorted(row for batch in batches for row in batch["input_ids"].tolist())


@pytest.mark.parametrize("method", METHODS)
def test_ranks_share_the_packs_and_resume_from_every_step_in_another_shape(config, method):
    packed = Packed(Dataset(config), "input_ids", 32, method, EOS)

    def loaders(world_size):
        options = {"shuffle": True, "lanes": 2, "with_mask": True, "world_size": world_size}
        return [DataLoader(packed, 12 // world_size, rank=rank, **options) for rank in range(world_size)]

    def real(step):
        return rows_of({"input_ids": batch["input_ids"][mask]} for batch, mask in step)

    first, seen = loaders(2), []
    state = first[0].state_dict()
    for step in zip(*first, strict=True):
        others = loaders(3)
        for one in others:
            one.load_state_dict(state)
        assert real(next(iter(one)) for one in others) == real(step)
        seen, state = seen + real(step), first[0].state_dict()
    assert sorted(seen) == rows_of([packed[:]])


@pytest.mark.slow
@pytest.mark.parametrize(("method", "start"), [("concat", "fork"), ("best_fit", "spawn")])
def test_torchs_loader_and_workers_give_the_same(config, method, start):
    packed = Packed(Dataset(config), "input_ids", 32, method, EOS)
    ours = DataLoader(packed, 5, shuffle=True, collate_fn=flat_collate)
    theirs = torch.utils.data.DataLoader(
        packed,
        batch_sampler=BatchSampler(packed, 5, shuffle=True),
        collate_fn=flat_collate,
        num_workers=1,
        multiprocessing_context=start,
    )
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::objds.ObjdsWarning")
@pytest.mark.parametrize("method", METHODS)
def test_a_small_cache_downloads_about_once_with_the_advised_shuffle(s3_location, tmp_path, method):
    config = save_documents(s3_location, long_tailed(12_000, 150), "200kB")
    dataset = Dataset(config, cache_folder_path=tmp_path, cache_limit="4MB")
    size, tokens = dataset.view.storage.shards.cached_sizes.sum(), 0
    packed = Packed(dataset, "input_ids", 512, method)
    planning = dataset.stats["bytes_downloaded"]
    advised = None
    if method == "best_fit":  # It shuffles whole sections, where `concat` shuffles small pieces.
        with pytest.warns(ObjdsWarning, match="too small") as warned:
            DataLoader(packed, 16, shuffle=True)
        advised = int(re.search(r"shuffle_shards=(\d+)", str(warned[0].message))[1])
    for batch in DataLoader(packed, 16, shuffle=True, shuffle_shards=advised):
        tokens += int(batch["input_ids"].count_nonzero())
    assert size > 10e6
    assert planning < 0.05 * size
    # Pieces of such small shards are a few blocks long, and neighbours share a block.
    assert dataset.stats["bytes_downloaded"] < (1.3 if advised else 1.5) * size
    assert tokens == dataset.lengths("input_ids").sum()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("eos", [None, EOS])
def test_batches_that_are_gathered_together_equal_those_read_alone(chats, method, eos):
    dataset = Dataset(chats.config, with_index=True).select([0, 1, 1, 3, 4, 5, 6] * 3)
    packed = Packed(dataset, "input_ids", 7, method, eos, overflow="split")
    wanted = [packed[at : at + 3] for at in range(0, len(packed), 3)]
    batches = iter(DataLoader(packed, 3))
    first = next(batches)
    dataset.view.storage.files().mapped.drop(0)  # As an eviction would.
    torch.testing.assert_close([first, *batches], wanted)


@pytest.fixture
def chats(folder_location):
    attributes = [("input_ids", "uint16", (None,)), ("labels", "int32", (None,)), ("text", "str", ())]
    config, rng = (
        DataConfig(**folder_location, dataset_name="d", attributes=attributes),
        np.random.default_rng(0),
    )
    tokens = [rng.integers(1, 50, length) for length in (5, 12, 3, 9, 16, 2, 7)]
    labels = [np.where(np.arange(len(one)) < len(one) // 3, -100, one) for one in tokens]
    with DataSaver(config) as saver:
        saver({"input_ids": tokens, "labels": labels, "text": list("abcdefg")})
    return Dataset(config, as_dict=True)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="Transformers refuses an older torch")
def test_a_models_loss_is_that_of_the_documents_run_apart(chats, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, initializer_range=0.5, use_cache=False, **sizes))
    apart = [{key: row[key].long()[None] for key in ("input_ids", "labels")} for row in chats]
    counts = [int((one["labels"][0, 1:] != -100).sum()) for one in apart]
    wanted = np.average([model(**one).loss.item() for one in apart], weights=counts)
    packed, numbers = (
        Packed(chats, "input_ids", 16, "best_fit"),
        chats.with_options(columns=["input_ids", "labels"]),
    )
    assert packed.padding > 0

    def loss(dataset, collate=None, without=None):
        (batch,) = DataLoader(dataset, len(dataset), collate_fn=collate)
        return model(**{key: one for key, one in batch.items() if key != without}).loss.item()

    masked = partial(pad_collate, attention_mask=True, multiple_of=8)
    for dataset, collate in [
        (packed, None),
        (packed, flat_collate),
        (numbers, flat_collate),
        (numbers, masked),
    ]:
        assert loss(dataset, collate) == pytest.approx(wanted, rel=1e-5)
    assert loss(packed, without="position_ids") != pytest.approx(wanted, rel=1e-3)

    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=chats, data_collator=masked)
    assert trainer.train().training_loss == pytest.approx(wanted, rel=0.2)


def test_the_flat_form_is_that_of_transformers():
    rows = [{"input_ids": torch.tensor(one, dtype=torch.int16), "id": 4} for one in ([5, 6, 7], [], [8, 9])]
    edges = torch.tensor([0, 3, 5], dtype=torch.int32)
    wanted = {
        "input_ids": torch.tensor([[5, 6, 7, 8, 9]]),
        "labels": torch.tensor([[-100, 6, 7, -100, 9]]),
        "position_ids": torch.tensor([[0, 1, 2, 0, 1]]),
        "seq_idx": torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.int32),
        "id": torch.tensor([4, 4, 4]),
    }
    wanted |= {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 3, "max_length_k": 3}
    torch.testing.assert_close(flat_collate(rows), wanted)
    with pytest.raises(DataError, match="'labels'"):
        flat_collate([row | {"labels": 1} for row in rows])


@pytest.mark.parametrize("lazy", [True, False])
def test_a_mask_left_padding_and_a_multiple(chats, lazy):
    rows = chats.__getitems__([2, 5]) if lazy else [dict(chats[2]), dict(chats[5])]
    (a, b, c), (d, e) = chats[2]["input_ids"].tolist(), chats[5]["input_ids"].tolist()
    batch = pad_collate(rows, value=70_000, side="left", multiple_of=4, attention_mask=True)
    assert batch.pop("text") == ["c", "f"]
    wanted = {
        "input_ids": torch.tensor([[70_000, a, b, c], [70_000, 70_000, d, e]]),
        "labels": torch.tensor([[-100, -100, b, c], [-100, -100, d, e]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1], [0, 0, 1, 1]]),
    }
    torch.testing.assert_close(batch, wanted)
    values, lengths = pad_collate(rows, side="left", multiple_of=5)["input_ids"]
    assert (values.tolist(), lengths.tolist()) == ([[0, 0, a, b, c], [0, 0, 0, d, e]], [3, 2])
    only = [{"input_ids": row["input_ids"]} for row in rows]
    assert pad_collate(only, attention_mask=True, labels=True)["labels"].tolist() == [[a, b, c], [d, e, -100]]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ([torch.ones(2)], {"attention_mask": True}, "as_dict"),
        ({"x": torch.ones(2)}, {"flat": True}, "input_ids"),
        ({"input_ids": torch.ones(2)}, {"flat": True, "multiple_of": 8}, "pads nothing"),
        ({"input_ids": torch.ones(2)}, {"labels": True}, "attention_mask"),
        ({"input_ids": torch.ones(2).int()}, {"attention_mask": True, "value": 0.5}, "0.5"),
        (torch.ones(2), {"side": "top"}, "side"),
        (torch.ones(2), {"multiple_of": 0}, "multiple_of"),
    ],
)
def test_bad_options_of_the_collate(row, options, cause):
    with pytest.raises(ConfigError, match=cause):
        pad_collate([row], **options)
