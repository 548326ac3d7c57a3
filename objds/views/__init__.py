"""Choices of a version's rows: selections, splits and logs."""
