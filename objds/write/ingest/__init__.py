"""Parallel ingestion: workers turn inputs into shards, and one commit publishes them in input order."""

from objds.write.ingest.run import ingest

__all__ = ["ingest"]
