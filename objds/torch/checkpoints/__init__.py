"""Checkpoints of a whole run: `api` is what users call, and `saving` and `loading` do the work."""
