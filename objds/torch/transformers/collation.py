"""Which columns are read for a trainer, how their rows become a batch, and what of that reaches the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import DataCollatorWithPadding, default_data_collator
from transformers.trainer_utils import RemoveColumnsCollator

from objds.errors import ConfigError
from objds.labels import LABEL_MASKS, LABELS, MASK, POSITIONS, TOKENS
from objds.loading.source import Source
from objds.torch.padding import Rounding, multiple_in, pad_collate
from objds.torch.transformers.base import source_in

Collate = Callable[[Sequence[Any]], Any]

_DOCUMENT_BOUNDS = (
    MASK,
    POSITIONS,
    "seq_idx",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
)
_OTHER_LABELS = "label", "label_ids"


@dataclass
class Collation(Rounding):
    source: Source
    collate: Collate
    multiple_of: int
    inputs: frozenset[str] | None
    """The keys that the model is given; None for all."""

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not isinstance(rows[0], Mapping):
            raise ConfigError(
                "A trainer's rows are dicts. Open the dataset with as_dict=True, and let its transform return one."
            )
        return self.collate(rows)

    def used(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        return (
            batch if self.inputs is None else {key: one for key, one in batch.items() if key in self.inputs}
        )


def collation_for(trainer: Any, dataset: Any, has_transform: bool) -> Collation:
    source = source_in(dataset)
    assert source is not None
    source = with_dict_rows(source)
    trainer._set_signature_columns_if_needed()
    taken = {*trainer._signature_columns, POSITIONS} if trainer.args.remove_unused_columns else None
    collate, steps = trainer.data_collator, getattr(dataset, "steps", None)
    multiple = getattr(collate, "pad_to_multiple_of", None) or multiple_in(collate)
    is_ours = getattr(collate, "func", collate) is pad_collate
    if collate is trainer._default_collator and _is_replaced(collate, source):
        collate, is_ours, multiple = _default_collate(trainer, source), True, 1
    inputs = None
    if taken is not None:
        # Our collate turns the masks into labels, so it must see them.
        needed = taken | {*LABEL_MASKS} if is_ours else taken
        columns = [name for name in source.column_names if name in needed]
        if columns and not (steps is not None or has_transform or source.changes_rows):
            source = source.narrowed_to(columns)
        if is_ours:
            inputs = frozenset([*taken, *_DOCUMENT_BOUNDS])
        elif not has_transform:
            collate = RemoveColumnsCollator(collate, list(taken))
    return Collation(source, collate if steps is None else partial(steps.then, collate), multiple, inputs)


def with_dict_rows(source: Source) -> Source:
    """The source with rows as dicts. A transform still gets the form of row that it was written for."""
    if source.changes_rows or source.as_dict:
        return source
    return source.narrowed_to(source.column_names)


def _is_replaced(collator: Any, source: Source) -> bool:
    """Whether our collate replaces this one.

    Transformers' defaults don't pad labels, and they and TRL's break packs.
    """
    if type(collator).__module__ == "trl.trainer.sft_trainer":
        return POSITIONS in source.column_names
    return collator is default_data_collator or type(collator) is DataCollatorWithPadding


def _default_collate(trainer: Any, source: Source) -> Collate:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    config: Any = getattr(trainer.model, "config", None)
    is_causal = trainer._is_causal
    if is_causal and POSITIONS in source.column_names and _needs_flat_packs(config.get_text_config()):
        options: dict[str, Any] = {"flat": True}
    else:
        pads = (getattr(one, "pad_token_id", None) for one in (tokenizer, config))
        # Padded on the left, a causal model would learn a row's first token from the padding.
        side = "right" if is_causal else getattr(tokenizer, "padding_side", "right")
        pad = next((one for one in pads if one is not None and one >= 0), 0)
        options = {"attention_mask": True, "labels": is_causal, "value": pad, "side": side}
    return partial(_collate_tokens, options, trainer.data_collator)


def _needs_flat_packs(config: Any) -> bool:
    """Whether packs must be flattened to one sequence with bounds, as FlashAttention and recurrent layers need."""
    recurrent = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    return bool(recurrent) or "flash" in (config._attn_implementation or "")


def _collate_tokens(options: dict[str, Any], otherwise: Collate, rows: Sequence[Any]) -> Any:
    batch = pad_collate(rows, **options) if TOKENS in rows[0] else otherwise(rows)
    for name in _OTHER_LABELS:
        if name in batch:
            batch[LABELS] = batch.pop(name)
    labels = batch.get(LABELS)
    if isinstance(labels, torch.Tensor):  # As Transformers' collators give them, whatever type was stored.
        batch[LABELS] = labels.float() if labels.is_floating_point() else labels.long()
    return batch
