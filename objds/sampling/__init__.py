"""Which rows each rank reads at each step, and which shards that takes. NumPy only."""
