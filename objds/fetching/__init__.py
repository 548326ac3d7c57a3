"""Gathers stored rows, from the cache or straight from the store."""
