"""Tries the model on a small pack before the first step, since not every model keeps documents apart."""

from typing import Any

import torch

from objds.errors import ConfigError
from objds.labels import LABELS, POSITIONS, TOKENS
from objds.torch.transformers.base import TrainerPart
from objds.torch.transformers.collation import Collation

# Two documents of two tokens; then with another first document, and with another second one.
_TRIALS = [3, 4, 5, 6], [7, 8, 5, 6], [3, 4, 7, 8]
# How much the first document may change the second's logits, beside what the second's own tokens do. A mixture
# of experts rounds by how many tokens each expert gets.
_ROUNDING, _HALF_PRECISION_ROUNDING = 1e-4, 0.05


class KeepingDocumentsApart(TrainerPart):
    _untried: Collation | None = None

    def _expect_packs(self, collation: Collation) -> None:
        if not (self._is_causal and POSITIONS in collation.source.column_names):
            return
        if "batch_transform" in self.loader_options or collation.source.changes_rows:
            return  # Then the user's code decides what the model gets.
        if _is_shifted(collation.source):
            raise ConfigError("Transformers' models shift their labels themselves. Leave out shift=True.")
        if self.get_cp_size() > 1:
            raise ConfigError(
                "Under context parallelism the documents of a pack attend to each other. Don't pack."
            )
        self._untried = collation

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._try_a_pack(model)
        return super().training_step(model, *args, **kwargs)

    def prediction_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._try_a_pack(model)
        return super().prediction_step(model, *args, **kwargs)

    def _try_a_pack(self, wrapped: Any) -> None:
        collation, self._untried = self._untried, None
        if collation is None:
            return
        model = wrapped if self.is_fsdp_enabled or self.is_deepspeed_enabled else self.model
        modes = [(module, module.training) for module in model.modules()]
        model.eval()
        try:
            base, other_first, other_second = (self._last_logits(model, collation, one) for one in _TRIALS)
        finally:
            for module, mode in modes:
                module.training = mode
        args = self.args
        is_half = (
            args.bf16 or args.fp16 or args.tf32 or any(one.element_size() < 4 for one in model.parameters())
        )
        rounding = _HALF_PRECISION_ROUNDING if is_half else _ROUNDING
        if (other_first - base).norm() > rounding * (other_second - base).norm():
            self._untried = collation
            raise ConfigError(
                f"With these batches, {type(self.model).__name__} lets the documents of a pack attend to each "
                "other. Leave out data_collator and use_cache=True; if this remains, the model takes no packs, so "
                "train on the rows themselves, with loader_options={'max_tokens': ...}."
            )

    def _last_logits(self, model: Any, collation: Collation, tokens: list[int]) -> torch.Tensor:
        row = {name: [1] * len(tokens) for name in collation.source.column_names}
        row |= {TOKENS: tokens, LABELS: tokens, POSITIONS: [0, 1, 0, 1]}
        batch = collation.used(collation([{key: torch.tensor(one) for key, one in row.items()}]))
        inputs = self._prepare_inputs({key: one for key, one in batch.items() if key != LABELS})
        with torch.no_grad(), self.compute_loss_context_manager():
            logits: torch.Tensor = model(**inputs)["logits"]
        return logits[0, len(tokens) - 1].float()


def _is_shifted(source: Any) -> bool:
    return getattr(source, "shift", False) is True or any(
        map(_is_shifted, getattr(source, "sources", {}).values())
    )
