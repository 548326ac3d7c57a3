"""Zarr 2 and 3, read by zarr-python."""
