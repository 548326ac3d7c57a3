"""Looking after stored datasets and the cache: what the objds command does."""
