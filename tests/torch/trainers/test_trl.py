"""TRL's trainers with the mixin, against the same trainers on Hugging Face datasets and against unbroken runs."""

import pickle

import datasets
import numpy as np
import pytest

pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")

import trl

from objds.errors import ConfigError
from objds.torch import Dataset, Packed
from objds.torch.transformers import TrainerMixin
from tests.support.launches import launch
from tests.support.tiny_models import WORDS, llama, tokenizer
from tests.support.trainers import arguments, documents, flat_weights, mean_loss, run, save

pytestmark = pytest.mark.slow

ROWS = documents(21)
TEXTS = [" ".join(WORDS[token] for token in row) for row in ROWS]
QUESTIONS = [[{"role": "user", "content": text}] for text in TEXTS]
ANSWERS = [[{"role": "assistant", "content": text}] for text in reversed(TEXTS)]
CHATS = {"messages": [question + answer for question, answer in zip(QUESTIONS, ANSWERS, strict=True)]}
PAIRS = {"prompt": QUESTIONS, "chosen": ANSWERS, "rejected": ANSWERS[1:] + ANSWERS[:1]}


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


class DPOTrainer(TrainerMixin, trl.DPOTrainer):
    pass


def trainer_of(kind, folder, data, dropout=0.0, loader_options=None, **options):
    is_dpo = issubclass(kind, trl.DPOTrainer)
    options = {"gradient_checkpointing": False, "pad_to_multiple_of": None} | options
    given = {"ref_model": llama()} if is_dpo else {}
    given |= {"loader_options": loader_options} if loader_options else {}
    return kind(
        llama(attention_dropout=dropout),
        args=arguments(folder, trl.DPOConfig if is_dpo else trl.SFTConfig, **options),
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        **given,
    )


@pytest.mark.parametrize(
    ("kind", "columns", "options"),
    [
        (SFTTrainer, CHATS, {"assistant_only_loss": True}),
        (SFTTrainer, {"text": TEXTS}, {"max_length": 6, "padding_free": False}),
        (SFTTrainer, {"prompt": TEXTS, "completion": [f" {text}" for text in TEXTS[::-1]]}, {}),
        (
            SFTTrainer,
            {"input_ids": ROWS, "assistant_masks": [[0, 0] + [1] * len(row[2:]) for row in ROWS]},
            {},
        ),
        (DPOTrainer, PAIRS, {}),
    ],
    ids=["chats", "texts", "completions", "tokens", "pairs"],
)
def test_the_weights_are_those_from_a_hugging_face_dataset(folder_location, tmp_path, kind, columns, options):
    options = {"train_sampling_strategy": "sequential", "num_train_epochs": 1} | options
    theirs = trainer_of(kind.__bases__[1], tmp_path, datasets.Dataset.from_dict(columns), **options)
    theirs.train()
    ours = trainer_of(kind, tmp_path, Dataset(save(folder_location, "d", **columns)), **options)
    ours.train()
    np.testing.assert_allclose(flat_weights(ours.model), flat_weights(theirs.model), atol=1e-6)
    loader = ours.get_train_dataloader()
    spawned = pickle.loads(pickle.dumps(loader.collate_fn))
    assert spawned([loader.dataset[0], loader.dataset[1]])["input_ids"].equal(next(iter(loader))["input_ids"])


def test_two_ranks_are_killed_and_resume_and_count_each_row_once(s3_location, tmp_path):
    configs = {
        SFTTrainer: save(s3_location, "chats", **CHATS),
        DPOTrainer: save(s3_location, "pairs", **PAIRS),
    }
    saving = {
        "save_strategy": "steps",
        "save_steps": 2,
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 2,
    }

    def train(kind, name, **options):
        trainer = trainer_of(kind, tmp_path / kind.__name__ / name, Dataset(configs[kind]), 0.3, **saving)
        return run(trainer, place=1, **options), trainer

    def resume(kind):
        unbroken, trainer = train(kind, "unbroken")
        trainer.model.save_pretrained(tmp_path / kind.__name__ / "model")
        resumed, _ = train(kind, "resumed", checkpoint=tmp_path / kind.__name__ / "killed" / "checkpoint-2")
        return unbroken, resumed, trainer.evaluate()["eval_loss"]

    def work(rank):
        with pytest.raises(ConfigError, match="max_tokens"):
            budget = {"max_tokens": 64, "length": [1] * 21}
            trainer_of(DPOTrainer, tmp_path, Dataset(configs[DPOTrainer]), loader_options=budget).train()
        return {kind.__name__: resume(kind) for kind in configs}

    def loss_in_one_batch(kind):
        trainer = trainer_of(kind, tmp_path, Dataset(configs[kind]), per_device_eval_batch_size=21)
        trainer.model.load_state_dict(
            type(trainer.model).from_pretrained(tmp_path / kind.__name__ / "model").state_dict()
        )
        return trainer.evaluate(datasets.Dataset.from_dict(CHATS if kind is SFTTrainer else PAIRS))[
            "eval_loss"
        ]

    for kind in configs:
        with pytest.raises(EOFError):
            launch(2, lambda rank, kind=kind: train(kind, "killed", kill_at=3))
    ranks = launch(2, work)
    for kind in configs:
        expected = loss_in_one_batch(kind)
        for unbroken, resumed, loss in (one[kind.__name__] for one in ranks):
            assert resumed == unbroken.after(2)
            assert loss == pytest.approx(expected, abs=1e-5)
    assert sorted(one for rank in ranks for one in rank["SFTTrainer"][0].numbers) == sorted([*range(21)] * 2)


def test_sft_keeps_packs_whole_and_apart_and_ignores_stored_padding(folder_location, tmp_path):
    padded = {
        "input_ids": [row + [0] * (12 - len(row)) for row in ROWS],
        "attention_mask": [[1] * len(row) + [0] * (12 - len(row)) for row in ROWS],
    }
    rows = Dataset(save(folder_location, "rows", input_ids=ROWS))
    packs = Packed(rows, "input_ids", 32, method="best_fit")
    trainer = trainer_of(SFTTrainer, tmp_path, packs, max_length=16)
    expected = pytest.approx(mean_loss(llama(), ROWS).item(), abs=1e-5)
    assert trainer.evaluate()["eval_loss"] == expected
    assert trainer.evaluate(Dataset(save(folder_location, "padded", **padded)))["eval_loss"] == expected
    with pytest.raises(ConfigError, match=r"objds\.torch\.Packed"):
        trainer_of(SFTTrainer, tmp_path, rows, packing=True)

    budgeted = trainer_of(SFTTrainer, tmp_path, rows, loader_options={"max_tokens": 32}, pad_to_multiple_of=8)
    assert max(batch["input_ids"].numel() for batch in budgeted.get_train_dataloader()) == 32
