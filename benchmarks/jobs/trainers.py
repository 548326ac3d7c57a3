"""Resuming Transformers' Trainer late in a run: with objds, and with a streaming Hugging Face dataset."""

import os
import time

import numpy as np
import torch

import objds
from benchmarks.workloads import WrongRows
from objds.torch import Dataset

BATCH, WORDS, DIGITS = 8, 64, 4
_ROWS_A_FILE = 50_000


class _Reached(Exception):
    pass


def _pieces(steps):
    """A tenth more documents than the steps take, of 64 to 192 tokens. The first few spell a row's number."""
    rows, random = steps * BATCH * 11 // 10, np.random.default_rng(0)
    for first in range(0, rows, _ROWS_A_FILE):
        numbers = np.arange(first, min(first + _ROWS_A_FILE, rows))
        tokens = random.integers(0, WORDS, (len(numbers), 192), np.int32)
        tokens[:, :DIGITS] = numbers[:, None] // WORDS ** np.arange(DIGITS) % WORDS
        yield [
            row[:length] for row, length in zip(tokens, random.integers(64, 193, len(numbers)), strict=True)
        ]


def _trainer(setting, kind, dataset, steps, **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, **sizes))
    args = transformers.TrainingArguments(
        setting.folder / "run",
        per_device_train_batch_size=BATCH,
        max_steps=steps + 1,
        save_steps=steps,
        use_cpu=True,
        disable_tqdm=True,
    )
    return kind(model, args, train_dataset=dataset, **options)


def _offline(setting):
    """Before Hugging Face's libraries are imported."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=str(setting.folder / "hf"))


def _stop_at_first_batch(model, inputs, *_):
    raise _Reached((inputs["input_ids"][:, :DIGITS].numpy() @ WORDS ** np.arange(DIGITS)).tolist())


def store(setting, bucket, steps):
    """The same rows in the bucket and in local Parquet files, and a checkpoint of that step."""
    _offline(setting)
    import pyarrow.parquet
    import transformers

    from objds.torch.transformers import Trainer

    config = objds.DataConfig(**setting.location(bucket), attributes=[("input_ids", "int32", (None,))])
    with objds.DataSaver(config) as saver:
        for number, rows in enumerate(_pieces(steps)):
            saver({"input_ids": rows})
            table = pyarrow.table({"input_ids": rows})
            pyarrow.parquet.write_table(table, setting.folder / f"{number:03}.parquet", row_group_size=5000)

    class Jump(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
            state.global_step = steps - 1
            train_dataloader.skip(steps - 1)
            np.save(setting.folder / "next.npy", train_dataloader.indices_at(steps))

    _trainer(setting, Trainer, Dataset(config), steps, callbacks=[Jump()]).train()
    yield {}


def ours(setting, bucket, steps):
    """Seconds from opening the dataset, with an empty cache, until the model is handed a batch."""
    _offline(setting)
    from transformers import LlamaForCausalLM  # noqa: F401  It is imported on first use.

    from objds.torch.transformers import Trainer

    while True:
        start = time.perf_counter()
        config = objds.DataConfig(**setting.location(bucket))
        with Dataset(config, cache_folder_path=setting.new_folder()) as dataset:
            trainer = _trainer(setting, Trainer, dataset, steps)
            trainer.training_step = _stop_at_first_batch
            try:
                trainer.train(str(setting.folder / f"run/checkpoint-{steps}"))
            except _Reached as reached:
                seconds, (rows,) = time.perf_counter() - start, reached.args
        if sorted(rows) != sorted(np.load(setting.folder / "next.npy")):
            raise WrongRows(f"The resumed run began with the rows {rows}.")
        yield {"value": seconds, "seconds": time.perf_counter() - start}


def streaming(setting, steps, patience):
    """The same with Transformers' own Trainer, which reads and drops the batches of all earlier steps."""
    _offline(setting)
    import datasets
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    def collate(rows):
        """Less than a real one would do."""
        nonlocal skipped
        skipped += 1
        if time.perf_counter() - start > patience:
            raise _Reached
        return {"input_ids": torch.tensor([row["input_ids"][:DIGITS] for row in rows])}

    start, skipped = time.perf_counter(), 0
    files = sorted(map(str, setting.folder.glob("*.parquet")))
    dataset = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True).shuffle(
        seed=0
    )
    trainer = _trainer(setting, Trainer, dataset, steps, data_collator=collate)
    trainer.training_step = _stop_at_first_batch
    try:
        trainer.train(str(setting.folder / f"run/checkpoint-{steps}"))
    except _Reached:
        seconds = time.perf_counter() - start
    yield {"value": seconds, "seconds": seconds, "cut_short": skipped <= steps, "skipped": skipped}
