"""`TrainerMixin` and `Trainer`: which loader the arguments stand for."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import transformers
from transformers.trainer_utils import seed_worker

from objds.errors import ConfigError, MissingExtraError, install_line
from objds.labels import TOKENS
from objds.torch.transformers.base import source_in
from objds.torch.transformers.collation import Collation, collation_for
from objds.torch.transformers.evaluation import Evaluating, EvaluationLoader
from objds.torch.transformers.loader import BatchLoader
from objds.torch.transformers.packs import KeepingDocumentsApart
from objds.torch.transformers.resuming import Resuming
from objds.torch.transformers.weighing import Weighing

if not hasattr(transformers.Trainer, "get_resumed_dataloader"):
    raise MissingExtraError(
        f"objds.torch.transformers needs a later Transformers than {transformers.__version__}: "
        + install_line("transformers")
    )

_NOT_OPTIONS = {
    "batch_size": "Set per_device_train_batch_size.",
    "collate_fn": "Pass it as data_collator.",
    "with_mask": "The trainer counts each row once without it.",
    "reuse_buffers": "The trainer holds several batches at once.",
}
# The loader options that don't change which rows come when.
_EVALUATION_OPTIONS = (
    "batch_transform",
    "num_threads",
    "seed_transforms",
    "rank",
    "world_size",
    "mesh",
    "timeout",
)


class TrainerMixin(KeepingDocumentsApart, Resuming, Weighing, Evaluating):
    """Lets a subclass of Transformers' `Trainer` take objds sources. Name it before that class.

    Args:
        args, kwargs: those of the trainer.
        loader_options: further arguments for `objds.torch.DataLoader`, such as `max_tokens`. Those that choose
            the order or the batches apply to training alone.

    Example:
        >>> class SFTTrainer(TrainerMixin, trl.SFTTrainer): ...
        >>> SFTTrainer(model, args, train_dataset=Dataset(config), processing_class=tokenizer).train()
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise ConfigError(f"Name TrainerMixin before the trainer among the bases of {cls.__name__}.")

    def __init__(self, *args: Any, loader_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self.loader_options = dict(loader_options or {})
        for name in self.loader_options.keys() & _NOT_OPTIONS:
            raise ConfigError(f"loader_options takes no {name}. {_NOT_OPTIONS[name]}")
        given = [*args, *kwargs.values()]
        settings = next((one for one in given if isinstance(one, transformers.TrainingArguments)), None)
        wrapped = partial(self._for_trl, settings=settings)
        super().__init__(*map(wrapped, args), **{name: wrapped(one) for name, one in kwargs.items()})
        is_given = any(one is self.data_collator for one in given)
        self._default_collator = None if is_given else self.data_collator

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the trainer's own. `eval_dataset` may be an objds source, or a dict of them."""
        return super().evaluate(self._for_trl(eval_dataset, self.args), *args, **kwargs)

    def _for_trl(self, argument: Any, settings: Any) -> Any:
        if not self._is_trl():
            return argument
        from objds.torch.transformers.trl import for_trl

        return for_trl(argument, settings, self._is_trl)

    def _is_trl(self, *names: str) -> bool:
        """Whether this is one of TRL's trainers; with `names`, one of those."""
        own = [one.__name__ for one in type(self).__mro__ if one.__module__.startswith("trl.")]
        return any(name in own for name in names) if names else bool(own)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[..., Any] | None = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> Any:
        if source_in(dataset) is None:
            if is_training and self.loader_options:
                raise ConfigError(f"loader_options are for objds sources, not a {type(dataset).__name__}.")
            return super()._get_dataloader(
                dataset, description, batch_size, sampler_fn, is_training, **kwargs
            )
        if self.get_sp_size() > 1:
            raise ConfigError(
                "DeepSpeed's sequence parallelism replaces the loader. Use context parallelism."
            )
        if source_in(dataset) is dataset:
            dataset = self._for_trl(dataset, self.args)
        collation = collation_for(self, dataset, has_transform="batch_transform" in self.loader_options)
        self._expect_packs(collation)
        if is_training:
            return self._training_loader(collation, batch_size)
        options = {name: one for name, one in self.loader_options.items() if name in _EVALUATION_OPTIONS}
        options = self._options_from_arguments() | options | {"persistent_workers": False}
        return EvaluationLoader(collation, batch_size, options)

    def _training_loader(self, collation: Collation, batch_size: int) -> BatchLoader:
        args, options = self.args, self._options_from_arguments()
        options |= {"shuffle": self._shuffles(), "drop_last": args.dataloader_drop_last}
        options["worker_init_fn"] = partial(
            seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index
        )
        if self.loader_options.get("max_tokens") is None:
            options["batch_size"] = batch_size
        elif self._is_trl("DPOTrainer") and args.world_size > 1:
            raise ConfigError("DPOTrainer needs as many pairs on every rank. Leave out max_tokens.")
        else:
            options["length"] = TOKENS
        loader = BatchLoader(collation, **options | self.loader_options)
        self.accelerator.prepare_data_loader(loader, device_placement=False)  # The trainer moves its inputs.
        if not loader.drop_last:
            loader.end_with("short" if self._takes_unequal_batches() else "fill")
        return loader

    def _options_from_arguments(self) -> dict[str, Any]:
        args = self.args
        options = {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory,
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order,
        }
        replicas = self.get_tp_size() * self.get_cp_size()
        if replicas > 1 and "mesh" not in self.loader_options:
            options |= {"rank": args.process_index // replicas, "world_size": args.world_size // replicas}
        return options

    def _shuffles(self) -> bool:
        strategy = self.args.train_sampling_strategy
        if type(self)._get_train_sampler is not transformers.Trainer._get_train_sampler:
            raise ConfigError(
                f"{type(self).__name__} has a sampler of its own, and objds's loader makes its own order. Choose "
                "that with loader_options, or do without TrainerMixin."
            )
        if strategy not in ("random", "sequential"):
            raise ConfigError(
                f"In place of train_sampling_strategy={strategy!r}, pass loader_options={{'max_tokens': ...}}, "
                "which makes batches of similar lengths."
            )
        return bool(strategy == "random")

    def _takes_unequal_batches(self) -> bool:
        """Whether ranks may have batches of different sizes. Custom losses may gather a value for each row."""
        modules = "transformers.trainer", "trl.trainer.sft_trainer"
        return self.compute_loss.__module__ in modules


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """Transformers' `Trainer`, which also takes any objds source as `train_dataset` and `eval_dataset`.

    Args:
        args, kwargs: as for Transformers' own.
        loader_options: as for `TrainerMixin`.

    Example:
        >>> trainer = Trainer(model, args, train_dataset=Dataset(config), loader_options={"max_tokens": 16384})
        >>> trainer.train(resume_from_checkpoint=True)
    """
