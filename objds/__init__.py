"""Train from shared buckets."""
