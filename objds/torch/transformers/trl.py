"""Sources for TRL's trainers, which prepare a Hugging Face dataset as they start.

They get a stand-in that notes their `map` and `filter` calls. The loader then runs those on each batch's rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import datasets
import dill

from objds.errors import ConfigError, DataError
from objds.labels import IGNORED, LABEL_MASKS, LABELS, MASK, POSITIONS, TOKENS
from objds.loading.source import Source
from objds.torch.transformers.base import source_in
from objds.torch.transformers.collation import Collate, with_dict_rows

Row = dict[str, Any]
Step = Callable[[Row], Row]

_REFUSED = {
    "packing": "Pack with objds.torch.Packed instead.",
    "eval_packing": "Pack with objds.torch.Packed instead.",
    "precompute_ref_log_probs": "Without it, the reference model runs in each step.",
}


def for_trl(argument: Any, settings: Any, is_trainer: Callable[..., bool]) -> Any:
    """A source, or each in a dict, as its stand-in. Anything else stays as it is."""
    if type(argument) is dict and any(source_in(one) is not None for one in argument.values()):
        return {name: for_trl(one, settings, is_trainer) for name, one in argument.items()}
    if (source := source_in(argument)) is None or isinstance(argument, Prepared):
        return argument
    for name, advice in _REFUSED.items():
        if getattr(settings, name, False):
            raise ConfigError(f"{name}=True needs a Hugging Face dataset. Leave it out. {advice}")
    source = with_dict_rows(source)
    if POSITIONS in source.column_names:
        return Prepared(source, None)  # Packs are ready, and max_length would cut them.
    steps: list[Step] = [_as_lists]
    if is_trainer("SFTTrainer"):
        whole = getattr(settings, "completion_only_loss", None) is False
        steps.append(
            partial(_labelled, [one for one in LABEL_MASKS if not (whole and one == "completion_mask")])
        )
    # These two drop rows whose answer is cut off whole. Such a row gives no gradient, so it may as well stay.
    return Prepared(source, RowSteps(steps), keeps_all=is_trainer("SFTTrainer", "DPOTrainer"))


class RowSteps:
    def __init__(self, steps: list[Step]) -> None:
        self.all = steps

    def __call__(self, row: Row) -> Row:
        for step in self.all:
            row = step(row)
        return row

    def then(self, collate: Collate, rows: Sequence[Row]) -> Any:
        return collate(list(map(self, rows)))

    def __getstate__(self) -> Any:
        return dill.dumps(self.all)  # For spawned workers. TRL's are local functions.

    def __setstate__(self, state: bytes) -> None:
        self.all = dill.loads(state)


class Prepared(datasets.IterableDataset):  # type: ignore[misc]
    """The stand-in for a source.

    It has the type of a Hugging Face dataset, since TRL checks that, and nothing else of it.
    """

    def __init__(self, source: Source, steps: RowSteps | None, keeps_all: bool = True) -> None:
        self.objds_source, self.steps, self._keeps_all = source, steps, keeps_all

    def __len__(self) -> int:
        return len(self.objds_source)

    def __iter__(self) -> Iterator[Row]:
        rows: Any = self.objds_source
        return map(self.steps or _as_lists, rows)

    def __repr__(self) -> str:
        return f"<{self.objds_source!r}, prepared by TRL>"

    @cached_property
    def column_names(self) -> list[str]:
        return list(next(iter(self), ()))

    def map(
        self,
        function: Callable[..., Any],
        *,
        fn_kwargs: Mapping[str, Any] | None = None,
        remove_columns: str | list[str] | None = None,
        batched: bool = False,
    ) -> "Prepared":
        if batched:
            raise ConfigError("This trainer prepares many rows at once, which needs a Hugging Face dataset.")
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or []
        return self._with(partial(_mapped, partial(function, **(fn_kwargs or {})), removed))

    def filter(self, function: Callable[[Row], bool]) -> "Prepared":
        return self if self._keeps_all else self._with(partial(_accepted, function))

    def shuffle(self, seed: int | None = None) -> "Prepared":
        return self  # The loader does.

    def _with(self, step: Step) -> "Prepared":
        if self.steps is None:
            return self
        return Prepared(self.objds_source, RowSteps([*self.steps.all, step]), self._keeps_all)


def _as_lists(row: Any) -> Row:
    """A row with numbers as Python lists, as a Hugging Face dataset gives them. Images stay tensors."""
    if not isinstance(row, Mapping):
        raise ConfigError(
            "TRL's rows are dicts. Open the dataset with as_dict=True, and let its transform return one."
        )
    return {key: one.tolist() if getattr(one, "ndim", 2) < 2 else one for key, one in row.items()}


def _labelled(masks: list[str], row: Row) -> Row:
    """A row with labels that honour all its masks. TRL knows only some, and would train on stored padding."""
    if TOKENS not in row:
        return row
    labels: list[int] = row[LABELS if LABELS in row else TOKENS]
    for name in row.keys() & masks:
        if len(row[name]) != len(labels):
            raise DataError(f"Each row needs one of {name!r} for each of {TOKENS!r}.")
        labels = [label if bit else IGNORED for label, bit in zip(labels, row[name], strict=True)]
    sequences = {TOKENS: row[TOKENS], LABELS: labels}
    if MASK in row:
        sequences = {
            key: [one for one, bit in zip(values, row[MASK], strict=True) if bit]
            for key, values in sequences.items()
        }
    return {key: one for key, one in row.items() if key not in LABEL_MASKS} | sequences


def _mapped(function: Step, removed: list[str], row: Row) -> Row:
    return {key: one for key, one in (row | function(row)).items() if key not in removed}


def _accepted(is_wanted: Callable[[Row], bool], row: Row) -> Row:
    if not is_wanted(row):
        raise DataError(
            "The trainer would drop a row, most likely as longer than max_length. Raise that, or leave such rows "
            "out with dataset.filter()."
        )
    return row
