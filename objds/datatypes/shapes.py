"""The shape of a row."""

MAX_DIMENSIONS = 16

Shape = tuple[int | None, ...]
