"""Rows written as Parquet. Import this module only once pyarrow is known to be there."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_ROW_GROUP_BYTES = 16 * 2**20


def write_parquet(path: Path, batches: Any, metadata: dict[bytes, str]) -> None:
    """Write a pyarrow `RecordBatchReader` to a Parquet file."""
    schema = batches.schema.with_metadata({**(batches.schema.metadata or {}), **metadata})
    with pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True) as writer:
        pending, size = [], 0
        for batch in batches:
            pending.append(batch)
            size += batch.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(pending))
                pending, size = [], 0
        if pending:
            writer.write_table(pa.Table.from_batches(pending))
