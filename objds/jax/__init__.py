"""objds for JAX."""

from objds.errors import import_extra

import_extra("jax", "jax", "objds.jax")

from objds.jax.functional import BatchState  # noqa: E402
from objds.jax.streams import Stream, batches, split_batches  # noqa: E402
from objds.jax.trees import attributes_of, flatten, save  # noqa: E402

__all__ = ["BatchState", "Stream", "attributes_of", "batches", "flatten", "save", "split_batches"]
