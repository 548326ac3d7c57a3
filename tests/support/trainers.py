"""Documents that can be told apart in a batch, and runs of Transformers' trainers that note what they saw."""

import os
import signal
from typing import NamedTuple

import numpy as np
import torch
import transformers

from objds import DataConfig, DataSaver
from tests.support.checkpoints import frozen

FIRST_WORD = 5


def documents(count, first=0):
    """Of 3 to 11 tokens. The first tells which it is."""
    rng = np.random.default_rng(first)
    numbers = range(first, first + count)
    return [[FIRST_WORD + one, *rng.integers(FIRST_WORD, 64, 2 + one * 5 % 9).tolist()] for one in numbers]


def save(location, name, **columns):
    """Lists of numbers become int32 sequences."""
    kinds = {str: ("str",), int: ("int16", ())}

    def attribute(name, one):
        is_tokens = isinstance(one, list) and isinstance(one[0], int)
        return name, *(("int32", (None,)) if is_tokens else kinds.get(type(one), ("json",)))

    attributes = [attribute(name, values[0]) for name, values in columns.items()]
    config = DataConfig(**location, dataset_name=name, attributes=attributes, max_object_size=512)
    with DataSaver(config) as saver:
        saver(columns)
    return config


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    plain = {"use_cpu": True, "bf16": False, "dataloader_pin_memory": False, "learning_rate": 0.01}
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4}
    return kind(str(folder), **quiet | plain | sizes | options)


class Run(NamedTuple):
    steps: dict
    """By step, the first token of each line that the model was trained on."""
    weights: object
    last_rate: float

    @property
    def numbers(self):
        return [token - FIRST_WORD for tokens in self.steps.values() for token in tokens]

    def after(self, step):
        return self._replace(steps={at: tokens for at, tokens in self.steps.items() if at >= step})


def run(trainer, checkpoint=None, kill_at=None, place=0):
    """`place` is that of the token which tells the lines apart."""
    steps, training_step = {}, trainer.training_step

    def noting(model, inputs, *rest):
        if trainer.state.global_step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        lines = [] if inputs.is_repeat else inputs["input_ids"][:, place].tolist()
        steps.setdefault(trainer.state.global_step, []).extend(lines)
        return training_step(model, inputs, *rest)

    trainer.training_step = noting
    trainer.train(checkpoint and str(checkpoint))
    return Run(steps, frozen(trainer.model), trainer.lr_scheduler.get_last_lr()[0])


def mean_loss(model, rows):
    """Over all tokens, with each document on its own."""
    total = sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss * (len(row) - 1) for row in rows)
    return total / sum(len(row) - 1 for row in rows)


def flat_weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
