"""Batch streams as pytrees of JAX arrays."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import jax
import numpy as np

from objds.errors import ConfigError, UnknownNameError
from objds.jax.functional import BatchState, Functions
from objds.jax.padding import Padding, has_varying_length
from objds.jax.trees import flatten, jax_dtypes, narrowed, nested
from objds.loading.stages.context import Context, KeyedIndices
from objds.loading.stream import Mode
from objds.schema import DataAttribute
from objds.sources.base import BaseSource
from objds.sources.reader import Reader
from objds.views.splits import Split


class _Trees:
    """Makes pytrees of JAX arrays from NumPy's batches."""

    def __init__(self, like: Any, attributes: list[DataAttribute], options: Mapping[str, Any]) -> None:
        self.structure, self.padding = jax.tree.structure(like), None
        if options.get("max_tokens") is not None:
            self.padding = Padding(attributes, options)
            attributes = [
                replace(one, shape=one.shape[1:]) if has_varying_length(one) else one for one in attributes
            ]
        self.dtypes = jax_dtypes(attributes)

    def on_host(self, batch: Mapping[str, np.ndarray]) -> Any:
        return jax.tree.unflatten(self.structure, [narrowed(batch, *leaf) for leaf in self.dtypes.items()])

    def on_device(self, batch: Mapping[str, Any], mask: Any) -> Any:
        if self.padding is not None:
            batch, mask = self.padding.padded(batch, mask)
        return jax.device_put((self.on_host(batch), mask))


class Stream:
    """An endless iterator of `(pytree, mask)`. `batches` makes one."""

    def __init__(
        self, reader: BaseSource, batch_size: int | None, like: Any, options: dict[str, Any]
    ) -> None:
        _require(reader, BaseSource)
        if "rng_seed" in options:
            raise ConfigError("rng_seed belongs to the functional form: use stream.functional(rng_seed=...).")
        if "batch_transform" in options:
            raise ConfigError("A JAX stream takes no batch_transform. Apply it in the loop's jitted step.")
        outputs = reader.output_attributes
        if reader.changes_rows:
            outputs = _transformed_attributes(reader, options.get("max_tokens") is not None)
        like = nested([one.name for one in outputs]) if like is None else like
        names, by_name = list(flatten(like)), {one.name: one for one in outputs}
        if not reader.changes_rows:
            reader = reader.narrowed_to(names)
            by_name = {one.name: one for one in reader.output_attributes}
        if unknown := [name for name in names if name not in by_name]:
            raise UnknownNameError(f"like names {unknown[0]!r}, and batches have only {list(by_name)}.")
        self._trees = _Trees(like, [by_name[name] for name in names], options)
        if options.get("world_size") is None and jax.process_count() > 1:
            own = {"rank": jax.process_index(), "world_size": jax.process_count(), "ranks_per_node": 1}
            options = own | {name: value for name, value in options.items() if value is not None}
        self._stream = stream = reader.batches(batch_size, **options)
        stream.convert = self._trees.on_device
        self.rows, self.batch_size, self.superbatch = stream.rows, stream.batch_size, stream.superbatch
        self.mode, self.steps_per_epoch = stream.mode, stream.steps_per_epoch
        self.shapes, self.dtypes = {name: by_name[name].shape for name in names}, self._trees.dtypes

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, jax.Array]:
        return self._stream.__next__()  # As there, no Ctrl-C may come after the batch is counted.

    def functional(
        self, rng_seed: int | None = None
    ) -> tuple[Callable[..., BatchState], Callable[[BatchState], Any], Callable[[], None]]:
        """`(init, next, release)` for the batches from here on. They leave this stream as it is.

        Args:
            rng_seed: also give a PRNG key for each row, after the mask.

        Example:
            >>> init, next_batch, release = stream.functional()
            >>> state, (batch, mask) = next_batch(init())
        """
        if self._trees.padding is not None:
            raise ConfigError("The functional form needs batches of one shape, and max_tokens gives several.")
        leaves = [jax.ShapeDtypeStruct(self.shapes[name], dtype) for name, dtype in self.dtypes.items()]  # type: ignore[no-untyped-call]
        row = jax.tree.unflatten(self._trees.structure, leaves)
        functions = Functions(self._stream, row, self._trees.on_host, rng_seed)
        return functions.init, functions.next, functions.release

    def state_dict(self) -> dict[str, Any]:
        """The stream's position, as a small JSON-compatible dict. It is the same on every rank."""
        return self._stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from a saved state, with its seed and order."""
        self._stream.load_state_dict(state_dict)

    def close(self) -> None:
        """Stop reading ahead. Leaving a `with` block, or dropping the stream, does the same."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def batches(
    reader: BaseSource,
    batch_size: int | None = None,
    mode: Mode = "shuffle",
    *,
    like: Any = None,
    **options: Any,
) -> Stream:
    """`Reader.batches` as pytrees of JAX arrays.

    Args:
        reader: a `Reader` or a view of one, or objds's `Windows`, `Packed` or `Mix`.
        like: a sample pytree, whose structure batches take and whose leaves alone are read. By default they
            are nested by the `/` in names.
        batch_size, mode, options: as for `Reader.batches`, but without a `batch_transform`.

    Example:
        >>> batch, mask = next(objds.jax.batches(Reader(config), 256))
    """
    return Stream(reader, batch_size, like, {"mode": mode, **options})


def split_batches(
    reader: Reader,
    batch_size: int,
    mode: Mode = "shuffle",
    *,
    train_ratio: float = 0.7,
    val_ratio: float = 0.1,
    shuffle: bool = False,
    split_seed: int = 0,
    by: Literal["row", "log"] = "row",
    stratify: Any = None,
    stable: bool = False,
    like: Any = None,
    **options: Any,
) -> Split[Stream]:
    """Streams `(train, val, test)` of the parts of `reader.split`; an empty one is None.

    Args:
        mode: that of the training stream. The others go in order.
        train_ratio, val_ratio, shuffle, split_seed, by, stratify, stable: as for `Reader.split`, whose `seed`
            is `split_seed`.
        reader, batch_size, like, options: as for `batches`.

    Example:
        >>> train, val, test = objds.jax.split_batches(Reader(config), 256, shuffle=True, stratify="label")
    """
    _require(reader, Reader)
    parts = reader.split(train_ratio, val_ratio, shuffle, split_seed, by=by, stratify=stratify, stable=stable)
    return Split(
        *(
            None if part is None else Stream(part, batch_size, like, {"mode": its_mode, **options})
            for part, its_mode in zip(parts, (mode, "ordered", "ordered"), strict=True)
        )
    )


def _transformed_attributes(reader: BaseSource, is_padded: bool) -> list[DataAttribute]:
    """The attributes of the first transformed row. With padded batches, variable-length ones may still vary."""
    (row,) = reader.__getitems__(KeyedIndices.of(np.zeros(1, np.int64), Context(np.zeros(1, np.uint64))))
    if not isinstance(row, dict) or any(isinstance(value, Mapping) for value in row.values()):
        raise ConfigError(
            f"A transform for a JAX stream returns a flat dict of arrays, with `/` in names to nest them, "
            f"not {row!r:.80}."
        )
    sequences = {one.name for one in reader.output_attributes if is_padded and has_varying_length(one)}
    values = {name: np.asarray(value) for name, value in row.items()}
    return [
        DataAttribute(name, "str", ())
        if one.dtype.kind in "OU"
        else DataAttribute(
            name, one.dtype, (None, *one.shape[1:]) if name in sequences and one.ndim else one.shape
        )
        for name, one in values.items()
    ]


def _require(reader: Any, kind: type) -> None:
    if not isinstance(reader, kind) or reader.framework != "objds":  # type: ignore[attr-defined]
        raise ConfigError(f"Expected an objds.Reader or a view of one, got {type(reader).__name__}.")
