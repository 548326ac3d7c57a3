"""Shard files, commits and checksums: the only code that knows the stored bytes."""
