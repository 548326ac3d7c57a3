"""Which tokens pad_collate makes labels of, and that packs never get a mask."""

from functools import partial

import numpy as np
import pytest
import torch

from objds import DataConfig, DataSaver, Reader
from objds.errors import ConfigError, DataError
from objds.torch import DataLoader, Dataset, Packed, pad_collate

X = -100
masked = partial(pad_collate, attention_mask=True, labels=True)


def rows_of(**columns):
    return [
        dict(zip(columns, map(torch.tensor, row), strict=True)) for row in zip(*columns.values(), strict=True)
    ]


def lists(batch):
    return {key: value.tolist() for key, value in batch.items() if isinstance(value, torch.Tensor)}


def save(location, shape=(None,), **columns):
    config = DataConfig(**location, dataset_name="d", attributes=[(name, "int32", shape) for name in columns])
    with DataSaver(config) as saver:
        saver(columns)
    return config


@pytest.mark.parametrize("shape", [(None,), (4,)])
def test_stored_padding_gets_no_labels(folder_location, shape):
    columns = {"input_ids": [[5, 6, 9, 9], [9, 7, 8, 4]], "attention_mask": [[1, 1, 0, 0], [0, 1, 1, 1]]}
    dataset = Dataset(save(folder_location, shape, **columns), as_dict=True)
    (batch,) = DataLoader(dataset, 2, collate_fn=masked)
    assert lists(batch) == columns | {"labels": [[5, 6, X, X], [X, 7, 8, 4]]}
    (flat,) = DataLoader(dataset, 2, collate_fn=partial(pad_collate, flat=True))
    assert flat["input_ids"].tolist() == [[5, 6, 7, 8, 4]] and flat["labels"].tolist() == [[X, 6, X, 8, 4]]
    assert flat["cu_seq_lens_q"].tolist() == [0, 2, 5] and "attention_mask" not in flat


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("name", ["assistant_masks", "completion_mask", "loss_mask"])
def test_labels_honour_each_mask(name, stored):
    tokens = [[10, 11, 12, 13], [20, 21]]
    rows = rows_of(
        input_ids=tokens, **{name: [[0, 0, 1, 1], [0, 1]]}, **({"labels": tokens} if stored else {})
    )
    assert masked(rows)["labels"].tolist() == [[X, X, 12, 13], [X, 21, X, X]]
    assert masked(rows, side="left")["labels"].tolist() == [[X, X, 12, 13], [X, X, X, 21]]
    assert pad_collate(rows, flat=True)["labels"].tolist() == [[X, X, 12, 13, X, 21]]
    assert rows[0]["input_ids"].tolist() == tokens[0]


def test_several_masks_all_count():
    rows = rows_of(input_ids=[[1, 2, 3, 4]], loss_mask=[[1.0, 1.0, 0.0, 0.5]], completion_mask=[[0, 1, 1, 1]])
    assert masked(rows)["labels"].tolist() == [[X, 2, X, 4]]


@pytest.mark.parametrize("collate", [masked, partial(pad_collate, flat=True)])
@pytest.mark.parametrize("name", ["attention_mask", "loss_mask"])
def test_a_mask_of_another_length_is_refused(collate, name):
    with pytest.raises(DataError, match=name):
        collate(rows_of(input_ids=[[1, 2, 3], [4, 5]], **{name: [[1, 1], [1, 1, 1]]}))


def test_an_encoders_mask_leaves_a_decoders_labels_and_classes_alone():
    rows = rows_of(input_ids=[[5, 0, 0]], attention_mask=[[1, 0, 0]], labels=[[7, 8, 9]])
    assert masked(rows)["labels"].tolist() == [[7, 8, 9]]
    rows = [{"input_ids": torch.tensor([5, 0]), "attention_mask": torch.tensor([1, 0]), "labels": 3}]
    assert masked(rows)["labels"].tolist() == [3]


def test_packs_get_no_mask_and_single_documents_do():
    packs = rows_of(input_ids=[[1, 2, 3, 4], [5, 6]], position_ids=[[0, 1, 0, 1], [0, 1]])
    assert lists(masked(packs)) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 0, 0]],
        "position_ids": [[0, 1, 0, 1], [0, 1, 0, 0]],
        "labels": [[X, 2, X, 4], [X, 6, X, X]],
    }
    single = rows_of(input_ids=[[1, 2, 3], [5]], position_ids=[[0, 1, 2], [0]])
    assert masked(single)["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert masked(single, side="left")["attention_mask"].tolist() == [[1, 1, 1], [0, 0, 1]]


def test_a_flat_batch_keeps_the_first_labels_of_shifted_packs():
    packs = rows_of(input_ids=[[1, 2, 3, 7, 8]], labels=[[2, 3, X, 8, X]], position_ids=[[0, 1, 2, 0, 1]])
    assert pad_collate(packs, flat=True)["labels"].tolist() == [[2, 3, X, 8, X]]


@pytest.mark.parametrize(
    ("tokens", "mask", "labels"),
    [
        ("{}_input_ids", "{}_attention_mask", "{}_labels"),
        ("input_ids_{}", "attention_mask_{}", "labels_{}"),
        ("{}_ids", "{}_attention_mask", "{}_labels"),
        ("{}", "{}_attention_mask", "{}_labels"),
    ],
)
def test_preference_pairs_get_masks_and_labels(tokens, mask, labels):
    sides = {"prompt": [[1], [1, 2]], "chosen": [[3, 4], [5]], "rejected": [[6], [7, 8, 2]]}
    rows = rows_of(**{tokens.format(side): values for side, values in sides.items()})
    rows = [
        row | {mask.format("chosen").replace("attention", "loss"): torch.tensor(keep)}
        for row, keep in zip(rows, [[0, 1], [1]], strict=True)
    ]
    batch = lists(masked(rows, value=9))
    assert batch[tokens.format("rejected")] == [[6, 9, 9], [7, 8, 2]]
    assert batch[mask.format("prompt")] == [[1, 0], [1, 1]] and labels.format("prompt") not in batch
    assert batch[mask.format("chosen")] == [[1, 1], [1, 0]]
    assert batch[labels.format("chosen")] == [[X, 4], [5, X]]
    assert batch[labels.format("rejected")] == [[6, X, X], [7, 8, 2]]


def test_other_columns_are_named_in_tokens():
    rows = rows_of(good=[[3, 4], [5]], bad=[[6], [7]])
    with pytest.raises(ConfigError, match="tokens="):
        masked(rows)
    batch = masked(rows, tokens=["good", "bad"])
    assert batch["good_labels"].tolist() == [[3, 4], [5, X]] and batch["bad_attention_mask"].tolist() == [
        [1],
        [1],
    ]


@pytest.mark.slow
def test_a_jax_mask_is_false_for_stored_padding(folder_location):
    import objds.jax

    config = save(folder_location, input_ids=[[5, 6, 9]], attention_mask=[[1, 1, 0]])
    _, mask = next(objds.jax.batches(Reader(config), max_tokens=3, length="input_ids", mode="ordered"))
    assert np.asarray(mask).tolist() == [[True, True, False]]


@pytest.mark.slow
def test_the_loss_of_masked_packs_is_that_of_their_documents(folder_location):
    from tests.support.tiny_models import llama

    documents = np.random.default_rng(0).integers(3, 40, (8, 8))
    packs = Packed(Dataset(save(folder_location, input_ids=list(documents))), "input_ids", 32, "best_fit")
    model, whole = llama(), torch.tensor(documents)
    packed = model(**masked([packs[0], packs[1]], multiple_of=5), use_cache=False).loss
    assert packed.item() == pytest.approx(model(input_ids=whole, labels=whole).loss.item(), abs=1e-5)


@pytest.mark.slow
def test_transformers_own_trainer_and_collators_refuse_to_mask_packs(folder_location, tmp_path):
    import transformers

    from tests.support.tiny_models import llama, tokenizer

    packs = Packed(Dataset(save(folder_location, input_ids=[[3, 4, 5]] * 8)), "input_ids", 6)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no")
    trainer = transformers.Trainer(llama(), arguments, train_dataset=packs, processing_class=tokenizer())
    with pytest.raises(ConfigError, match=r"DataCollatorWithPadding.*objds\.torch\.transformers\.Trainer"):
        trainer.train()
    for collate in (
        transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
        transformers.DataCollatorWithFlattening(),
    ):
        with pytest.raises(ConfigError, match="attend to each other"):
            next(iter(DataLoader(packs, 2, collate_fn=collate)))
    trainer.data_collator = transformers.default_data_collator
    assert "attention_mask" not in next(iter(trainer.get_train_dataloader()))
