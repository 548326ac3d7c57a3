"""A training run's checkpoints. Not the packs of commits under `checkpoints/`, which are in `history`."""
