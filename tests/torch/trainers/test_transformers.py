"""Transformers' real Trainer on one rank and on two, against unbroken runs and losses worked out by hand."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers

pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")

from objds import DataSaver, Reader
from objds.errors import ConfigError
from objds.torch import Dataset, Mix, Packed, Windows, pad_collate
from objds.torch.transformers import Trainer, TrainerMixin
from tests.support.launches import launch
from tests.support.tiny_models import llama, tokenizer
from tests.support.trainers import arguments, documents, flat_weights, mean_loss, run, save

pytestmark = pytest.mark.slow

ROWS = documents(21)
SAVING = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "num_train_epochs": 1}


@pytest.fixture
def config(folder_location):
    return save(folder_location, "rows", input_ids=ROWS, note=["unused"] * len(ROWS))


def after_one_step(model, loss):
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return flat_weights(model)


def test_two_ranks_are_killed_and_resume_there_or_on_one(s3_location, tmp_path):
    config = save(s3_location, "rows", input_ids=ROWS)

    def train(name, **options):
        evaluating = {"eval_strategy": "epoch", "dataloader_num_workers": 1}
        args = arguments(tmp_path / name, gradient_accumulation_steps=2, **SAVING, **evaluating)
        data = Dataset(config)
        return run(Trainer(llama(attention_dropout=0.3), args, None, data, data), **options)

    with pytest.raises(EOFError):
        launch(2, lambda rank: train("killed", kill_at=4))
    saved = {step: tmp_path / "killed" / f"checkpoint-{step}" for step in (2, 3, 4)}
    ranks = launch(2, lambda rank: (train("a"), {step: train("b", checkpoint=saved[step]) for step in saved}))
    for unbroken, resumed in ranks:
        assert resumed == {step: unbroken.after(step) for step in saved}
    assert sorted(ranks[0][0].numbers + ranks[1][0].numbers) == sorted([*range(21)] * 2)

    (alone,) = launch(1, lambda rank: train("c", checkpoint=saved[2]))
    assert sorted(alone.numbers) == sorted(one for _, resumed in ranks for one in resumed[2].numbers)
    assert alone.last_rate == 0


def test_a_resume_on_more_ranks_after_an_append_leaves_no_row_out(config, tmp_path):
    def train(name, checkpoint=None):
        return run(Trainer(llama(), arguments(tmp_path / name, **SAVING), None, Dataset(config)), checkpoint)

    (first,) = launch(1, lambda rank: train("first"))
    with DataSaver(config) as saver:
        saver({"input_ids": documents(6, first=21), "note": ["new"] * 6})
    ranks = launch(2, lambda rank: train("second", tmp_path / "first" / "checkpoint-7"))
    assert sorted(first.numbers[:14] + ranks[0].numbers + ranks[1].numbers) == sorted(
        [*range(21), *range(27)]
    )
    assert ranks[0].last_rate == 0 and max(ranks[0].steps) + 1 == 7 + 2 + 7


@pytest.mark.parametrize(
    ("options", "loader_options"),
    [
        ({"num_train_epochs": 1.7, "dataloader_drop_last": True}, {}),
        ({"dataloader_num_workers": 1}, {"max_tokens": 32}),
    ],
)
def test_a_mix_resumes_from_each_checkpoint(config, tmp_path, options, loader_options):
    def train(name, checkpoint=None):
        rows = Dataset(config)
        mix = Mix({"a": rows.select(range(6)), "b": rows.select(range(6, 21))}, {"a": 1, "b": 1})
        args = arguments(tmp_path / name, gradient_accumulation_steps=3, **SAVING | options)
        trainer = Trainer(llama(attention_dropout=0.3), args, None, mix, loader_options=loader_options)
        return run(trainer, checkpoint)

    unbroken = train("a")
    assert len(unbroken.steps) > 3
    for step in list(unbroken.steps)[1:]:
        assert train("b", tmp_path / "a" / f"checkpoint-{step}") == unbroken.after(step)


def test_a_collator_that_draws_resumes_and_so_does_a_save_in_mid_step(config, tmp_path):
    class AsOnASignal(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **kwargs):
            if state.global_step == 13:
                unbroken_trainer._save_checkpoint(unbroken_trainer.model, None)

    def trainer(name, **options):
        words = tokenizer()
        words.mask_token = "<unk>"
        collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.6)
        args = arguments(tmp_path / name, **SAVING | {"max_steps": 15, "save_steps": 4})
        return Trainer(llama(), args, collator, Dataset(config), **options)

    unbroken = run(unbroken_trainer := trainer("a", callbacks=[AsOnASignal()]))
    assert run(trainer("b"), tmp_path / "a" / "checkpoint-4") == unbroken.after(4)
    assert not run(trainer("b"), tmp_path / "a" / "checkpoint-15").steps
    resumed = trainer("b")
    run(resumed, tmp_path / "a" / "checkpoint-13")
    states = [(tmp_path / name / "checkpoint-15" / "objds_loader.json").read_text() for name in "ab"]
    assert states[0] == states[1]

    (tmp_path / "a" / "checkpoint-4" / "objds_loader.json").unlink()
    with pytest.raises(ConfigError, match="ignore_data_skip=True"):
        run(resumed := trainer("b"), tmp_path / "a" / "checkpoint-4")
    resumed.args.ignore_data_skip = True
    assert len(run(resumed, tmp_path / "a" / "checkpoint-4").steps) == 11


def test_on_two_ranks_each_token_weighs_the_same_and_each_row_counts_once(config, tmp_path):
    class OwnLoss(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    def stepped(kind, sums, **options):
        model = llama()
        model.accepts_loss_kwargs = sums
        args = arguments(tmp_path, gradient_accumulation_steps=16, **ONE_SGD_STEP)
        trainer = kind(model, args, train_dataset=Dataset(config), loader_options=options)
        assert len(run(trainer).steps) == 1
        return flat_weights(model)

    def evaluated(source, **options):
        def metrics(predicted):
            return {"first": predicted.inputs[:, 0].tolist(), "losses": len(predicted.losses)}

        args = arguments(tmp_path, include_for_metrics=["inputs", "loss"])
        trainer = Trainer(llama(), args, compute_metrics=metrics, **options)
        return trainer.evaluate(source), trainer.predict(source).predictions

    def work(rank):
        budgets = [{}, {"max_tokens": 24}, {"max_tokens": 40}]
        weights = [stepped(Trainer, sums, **budget) for sums in (True, False) for budget in budgets]
        weights.append(stepped(OwnLoss, True, max_tokens=24))
        data = Dataset(config)
        sources = (
            data,
            data.select(range(1)),
            data.select(range(16)),
            data.select(range(10)) + data.select([10]),
        )
        return weights, [evaluated(one, loader_options={"max_tokens": 24}) for one in sources]

    ranks = launch(2, work)
    model = llama()
    for weights, evaluations in ranks:
        for count, (metrics, logits) in zip((21, 1, 16, 11), evaluations, strict=True):
            rows = ROWS[:count]
            assert metrics["eval_loss"] == pytest.approx(mean_loss(model, rows).item(), abs=1e-5)
            assert (metrics["eval_first"], metrics["eval_losses"]) == ([row[0] for row in rows], count)
            own = model(torch.tensor([row[:1] for row in rows])).logits.detach()
            np.testing.assert_allclose(logits[:, :1], own, atol=1e-4)
        expected = after_one_step(fresh := llama(), mean_loss(fresh, ROWS))
        np.testing.assert_allclose(weights, [expected] * len(weights), atol=1e-5)


def test_packs_keep_their_documents_apart_with_a_tokenizer(config, tmp_path):
    packs = Packed(Dataset(config), "input_ids", 32, method="best_fit")
    args = arguments(tmp_path, gradient_accumulation_steps=16, **ONE_SGD_STEP)
    loss = mean_loss(model := llama(), ROWS)
    for source, collator in (packs, None), (Mix({"a": packs}), partial(pad_collate, flat=True)):
        trainer = Trainer(llama(), args, collator, source, source, processing_class=tokenizer())
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    trainer = Trainer(llama(), args, train_dataset=packs, processing_class=tokenizer())
    trainer.train()
    np.testing.assert_allclose(flat_weights(trainer.model), after_one_step(model, loss), atol=1e-5)


def test_a_model_that_is_not_named_as_causal_gets_labels_and_packs(config, tmp_path):
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
    model, rows = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval(), Dataset(config)
    sources = {"rows": rows, "packs": Packed(rows, "input_ids", 32, method="best_fit")}
    metrics, expected = Trainer(model, arguments(tmp_path)).evaluate(sources), mean_loss(model, ROWS).item()
    assert [metrics[f"eval_{name}_loss"] for name in sources] == pytest.approx([expected] * 2, abs=1e-5)


def test_packs_that_would_go_wrong_are_refused(config, tmp_path):
    def merging(rows):
        return {"input_ids": (tokens := torch.stack([row["input_ids"] for row in rows])), "labels": tokens}

    packs, args = Packed(Dataset(config), "input_ids", 32), arguments(tmp_path)
    sizes = {"vocab_size": 64, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    bloom = transformers.BloomForCausalLM(transformers.BloomConfig(**sizes))
    for trainer in Trainer(bloom, args, None, packs), Trainer(llama(), args, merging, packs):
        with pytest.raises(ConfigError, match="attend to each other"):
            trainer.train()
    shifted = Mix({"a": Packed(Dataset(config), "input_ids", 32, shift=True)})
    with pytest.raises(ConfigError, match="shift=True"):
        Trainer(llama(), args, None, shifted).train()


def test_masks_become_labels_and_unused_columns_are_not_read(folder_location, tmp_path):
    masks = [[0, 0] + [1] * (len(row) - 2) for row in ROWS]
    config = save(folder_location, "chat", input_ids=ROWS, assistant_masks=masks, note=["unused"] * 21)
    args = arguments(tmp_path, train_sampling_strategy="sequential")
    for source in Dataset(config), Reader(config):
        loader = Trainer(llama(), args, None, source, processing_class=tokenizer()).get_train_dataloader()
        batch = next(iter(loader))
        assert loader.dataset.column_names == ["input_ids", "assistant_masks"]
        assert batch.keys() == {"input_ids", "attention_mask", "labels"}
        assert batch["labels"][0].tolist() == [-100, -100, ROWS[0][2], *[-100] * 5]


def test_a_classifier_trains_as_on_a_hugging_face_dataset(folder_location, tmp_path):
    import datasets

    columns = {"input_ids": ROWS, "label": [one % 2 for one in range(21)]}
    weights = []
    for kind, data in [
        (transformers.Trainer, datasets.Dataset.from_dict(columns)),
        (Trainer, datasets.Dataset.from_dict(columns)),
        (Trainer, Dataset(save(folder_location, "classes", **columns))),
    ]:
        model = transformers.LlamaForSequenceClassification(llama().config)
        args = arguments(tmp_path, train_sampling_strategy="sequential", gradient_accumulation_steps=2)
        kind(model, args, train_dataset=data, processing_class=tokenizer()).train()
        weights.append(flat_weights(model))
    np.testing.assert_array_equal(weights[1:], [weights[0]] * 2)


def test_windows_weighted_mixes_and_transforms_are_taken(folder_location, config, tmp_path):
    class Mean(torch.nn.Linear):
        def forward(self, number):
            return {"loss": number.float().mean() + 0 * self.bias.sum()}

    numbers = Dataset(save(folder_location, "numbers", number=list(range(10))))
    trainer = Trainer(Mean(1, 1), arguments(tmp_path, label_names=["number"]))
    sources = {
        "windows": Windows(numbers, {"number": (0, 2)}),
        "mix": Mix({"a": numbers.select([0]), "b": numbers.select([8])}, {"a": 3, "b": 1}, length=12),
        "transformed": numbers.with_options(transform=lambda row: {"number": row[0] * 2}),
    }
    metrics = trainer.evaluate(sources)
    assert [metrics[f"eval_{name}_loss"] for name in sources] == pytest.approx([4.5, 2, 9])
    with pytest.raises(ConfigError, match="as_dict=True"):
        trainer.evaluate(numbers.with_options(transform=list))


def test_tensor_parallel_ranks_read_the_same_rows_and_count_them_once(config, tmp_path):
    def work(rank):
        args = arguments(tmp_path, include_for_metrics=["inputs"])
        data, metrics = Dataset(config), lambda predicted: {"first": predicted.inputs[:, 0].tolist()}
        trainer = Trainer(llama(), args, None, data, data, compute_metrics=metrics)
        trainer.get_tp_size = lambda: 2
        return [batch["input_ids"].tolist() for batch in trainer.get_train_dataloader()], trainer.evaluate()

    ranks = launch(4, work)
    assert ranks[0][0] == ranks[1][0] != ranks[2][0] == ranks[3][0]
    assert ranks[0][1]["eval_first"] == [row[0] for row in ROWS]
    assert ranks[0][1]["eval_loss"] == pytest.approx(mean_loss(llama(), ROWS).item(), abs=1e-5)


def test_what_the_loader_cannot_do_is_refused(config, tmp_path):
    class OwnSampler(Trainer):
        def _get_train_sampler(self, dataset):
            return range(len(dataset))

    with pytest.raises(ConfigError, match="before the trainer"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})
    with pytest.raises(ConfigError, match="several batches at once"):
        Trainer(llama(), arguments(tmp_path), loader_options={"reuse_buffers": True})
    with pytest.raises(ConfigError, match="sampler of its own"):
        OwnSampler(llama(), arguments(tmp_path), None, Dataset(config)).train()
    with pytest.raises(ConfigError, match="max_tokens"):
        args = arguments(tmp_path, train_sampling_strategy="group_by_length")
        Trainer(llama(), args, None, Dataset(config)).train()
