"""Linked shards: an index of chunks in users' own files, and the decoding of those chunks into rows."""
