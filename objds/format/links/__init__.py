"""Linked shards: an index of chunks in other people's HDF5 files, and the way from those chunks to rows."""
