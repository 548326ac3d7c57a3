"""Batch streams as pytrees of JAX arrays."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import jax
import numpy as np

from objds.errors import ConfigError, UnknownNameError
from objds.jax.functional import BatchState, Functions
from objds.jax.padding import Padding, is_sequence
from objds.jax.trees import flatten, jax_dtypes, narrowed, nested
from objds.loading.stream import Mode, Streaming
from objds.loading.streamable import Streamable
from objds.sources.reader import Reader
from objds.views.splits import Split


class Stream:
    """An endless iterator of `(pytree, mask)`. `batches` makes one."""

    def __init__(
        self, reader: Streamable, batch_size: int | None, like: Any, options: dict[str, Any]
    ) -> None:
        _require(reader, Streaming)
        if "rng_seed" in options:
            raise ConfigError("rng_seed belongs to the functional form: use stream.functional(rng_seed=...).")
        if "batch_transform" in options:
            raise ConfigError("A JAX stream takes no batch_transform. Apply it in the loop's jitted step.")
        like = nested([one.name for one in reader._outputs]) if like is None else like
        self._names, self._structure = list(flatten(like)), jax.tree.structure(like)
        reader = reader._only(self._names)
        outputs = {one.name: one for one in reader._outputs}
        if unknown := [name for name in self._names if name not in outputs]:
            raise UnknownNameError(f"like names {unknown[0]!r}, and batches have only {list(outputs)}.")
        attributes, self._padding = [outputs[name] for name in self._names], None
        if options.get("max_tokens") is not None:
            self._padding = Padding(attributes, options)
            attributes = [
                replace(one, shape=one.shape[1:]) if is_sequence(one) else one for one in attributes
            ]
        self._dtypes = jax_dtypes(attributes)
        if options.get("world_size") is None and jax.process_count() > 1:
            own = {"rank": jax.process_index(), "world_size": jax.process_count(), "ranks_per_node": 1}
            options = own | {name: value for name, value in options.items() if value is not None}
        self._stream = stream = Streaming.batches(reader, batch_size, **options)
        self.rows, self.batch_size, self.superbatch = stream.rows, stream.batch_size, stream.superbatch
        self.mode, self.steps_per_epoch = stream.mode, stream.steps_per_epoch
        self.shapes = {name: stream.shapes[name] for name in self._names}
        self.dtypes = {name: self._dtypes[name] for name in self._names}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[Any, jax.Array]:
        batch, mask = next(self._stream)
        try:
            if self._padding is not None:
                batch, mask = self._padding.padded(batch, mask)
            tree, on_device = jax.device_put((self._as_tree(batch), mask))
        except BaseException:
            self._stream._step_back()
            raise
        return tree, on_device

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
        if self._padding is not None:
            raise ConfigError("The functional form needs batches of one shape, and max_tokens gives several.")
        functions = Functions(self._stream, self._as_tree, rng_seed)
        return functions.init, functions.next, functions.release

    def state_dict(self) -> dict[str, Any]:
        """Where the loop is, as small JSON. It is the same on every rank."""
        return self._stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from there, with the state's seed and order."""
        self._stream.load_state_dict(state_dict)

    def close(self) -> None:
        """Stop reading ahead. Leaving a `with` block, or dropping the stream, does the same."""
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _as_tree(self, batch: Mapping[str, np.ndarray]) -> Any:
        leaves = [narrowed(batch, name, self._dtypes[name]) for name in self._names]
        return jax.tree.unflatten(self._structure, leaves)


def batches(
    reader: Streamable,
    batch_size: int | None = None,
    mode: Mode = "shuffle",
    *,
    like: Any = None,
    **options: Any,
) -> Stream:
    """`Reader.batches` as pytrees of JAX arrays.

    Args:
        reader: a `Reader` or a view of one, an `objds.Mix` or an `objds.Packed`.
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


def _require(reader: Any, kind: type) -> None:
    if not isinstance(reader, kind):
        raise ConfigError(f"Expected an objds.Reader or a view of one, got {type(reader).__name__}.")
