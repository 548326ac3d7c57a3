"""Datasets written out as ordinary files."""
