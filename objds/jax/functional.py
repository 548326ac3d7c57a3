"""A stream as pure functions of a state, for `jit`, `scan` and `vmap`."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from objds.config.options import whole_number
from objds.errors import ClosedError
from objds.loading.stream import Stream

_MAX_STEP = 2**32 - 1
# The most states that can advance side by side, each with its own read-ahead.
_OPEN_STREAMS = 16
_Form: Any = jax.ShapeDtypeStruct


class BatchState(NamedTuple):
    """The state of a functional stream.

    `step` alone decides the next batch; the other fields cache superbatch `held`.
    """

    step: jax.Array
    held: jax.Array
    batches: Any
    masks: jax.Array


class Functions:
    def __init__(self, stream: Stream, row: Any, as_tree: Callable[[Any], Any], rng_seed: int | None) -> None:
        """`row` is a pytree with the shape and type of each leaf of one row."""
        self._size = stream.superbatch or 1
        self._origin, self._as_tree = stream.branch(0), as_tree
        self._origin.superbatch, self._origin.convert = self._size, None
        self._rng_seed = None if rng_seed is None else whole_number("rng_seed", rng_seed, 0, 2**32 - 1)
        lead = self._size, stream.batch_size
        self._form = (
            _Form((), np.uint32),
            jax.tree.map(lambda leaf: _Form((*lead, *leaf.shape), leaf.dtype), row),
            _Form(lead, np.bool_),
        )
        self._streams: OrderedDict[int, Stream] = OrderedDict()
        self._lock = threading.Lock()
        self._released = False
        self._take_compiled = jax.jit(self._take)

    def init(self, step: Any = 0) -> BatchState:
        """The state after `step` batches."""
        step = whole_number("step", step.item() if getattr(step, "shape", None) == () else step, 0, _MAX_STEP)
        return BatchState(*jax.device_put((np.uint32(step), *self._load(step // self._size))))

    def next(self, state: BatchState) -> tuple[BatchState, tuple[Any, ...]]:
        """`(state, (batch, mask))`, or with `rng_seed`, `(state, (batch, mask, keys))`."""
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
            # A loop of at most one iteration: unlike `cond`, it stays lazy under `vmap`.
            state = jax.lax.while_loop(self._is_used_up, self._refill, state)
        elif int(state.step) // self._size != int(state.held):
            with jax.ensure_compile_time_eval():
                state = self.init(state.step)
        step, batch = self._take_compiled(state)
        return state._replace(step=step), batch

    def release(self) -> None:
        """Stop reading ahead. No state can be refilled after this."""
        with self._lock:
            self._released = True
            while self._streams:
                self._streams.popitem()[1].close()

    def _is_used_up(self, state: BatchState) -> jax.Array:
        return state.step // self._size != state.held

    def _refill(self, state: BatchState) -> BatchState:
        # Without `held` as an argument, XLA would hoist the call out of the loop, and so make it at every step.
        loaded = jax.pure_callback(
            lambda number, _: self._load(number),
            self._form,
            state.step // self._size,
            state.held,
            vmap_method="sequential",
        )
        return BatchState(state.step, *loaded)

    def _take(self, state: BatchState) -> tuple[jax.Array, tuple[Any, ...]]:
        batch = jax.tree.map(lambda leaf: leaf[state.step % self._size], (state.batches, state.masks))
        if self._rng_seed is not None:
            # Numbered over all ranks, so that no two rows of a step share a key.
            size, rank = self._origin.batch_size, self._origin.cluster.rank
            key = jax.random.fold_in(jax.random.key(np.uint32(self._rng_seed)), state.step)
            places = jnp.arange(rank * size, (rank + 1) * size, dtype=np.uint32)
            batch += (jax.vmap(jax.random.fold_in, (None, 0))(key, places),)
        return state.step + 1, batch

    def _load(self, number: Any) -> tuple[np.uint32, Any, np.ndarray]:
        number = int(np.asarray(number))
        with self._lock:
            if self._released:
                raise ClosedError("These batch functions were released. Call functional() again.")
            stream = self._streams.pop(number, None) or self._origin.branch(number * self._size)
            batches, masks = next(stream)
            self._streams[number + 1] = stream
            if len(self._streams) > _OPEN_STREAMS:
                self._streams.popitem(last=False)[1].close()
        return np.uint32(number), self._as_tree(batches), masks
