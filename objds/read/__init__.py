"""Readers, views, and rows from the cache or straight from the store."""
