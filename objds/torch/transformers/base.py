"""What the parts of `TrainerMixin` share."""

from typing import TYPE_CHECKING, Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from objds.loading.source import Source
from objds.torch.sources import as_mix

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


class TrainerPart(_Trainer):  # type: ignore[misc]
    """Overrides methods of the trainer that it is mixed with."""

    current_gradient_accumulation_steps: float
    gather_function: Any

    @property
    def _is_causal(self) -> bool:
        """Whether the model is a causal LM.

        The trainer goes by its name, and misses some, such as `GPT2LMHeadModel`.
        """
        model = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        return self._loss_shifts_labels or any(one.__name__ in _CAUSAL_MODELS for one in type(model).__mro__)


def source_in(dataset: Any) -> Source | None:
    """The objds source that a dataset is, or that it stands in for under TRL; else None."""
    source = as_mix(getattr(dataset, "objds_source", dataset))
    return source if isinstance(source, Source) else None
