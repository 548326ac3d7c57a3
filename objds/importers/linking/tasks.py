"""What a worker does for a planned shard: reads its chunks once for their checksums, and stores its index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from objds.config.sources import folders_above, parent_of
from objds.errors import DataError, IntegrityError
from objds.format import keys
from objds.format.arrays import stored_arrays
from objds.format.codecs import NONE, codec_of, encode_block
from objds.format.digest import block_checksum, digest_of
from objds.format.entries import LINKS, Link, Shard
from objds.format.links.chunks import NEAR_BYTES_IN_BULK, Box, ChunkReader, in_rounds
from objds.format.links.filters import DEFLATE
from objds.format.links.index import LinkIndex, encode_index
from objds.format.links.segments import CHECKSUM, OFFSET, OWN, SIZE, Encoding, Segment, segment_bytes
from objds.format.links.sources import Sources, Stretch, fetch_stretches, plain_ranges
from objds.importers.linking.cutting import PlannedShard
from objds.importers.linking.zarr_chunks import find_chunks
from objds.write.ingest.records import IngestRecord, save_record
from objds.write.ingest.shards import Destination
from objds.write.ingest.tasks import IngestJob

_COPIED_CHUNK_BYTES = 16 * 1024


class IndexShards(NamedTuple):
    """Indexes a few shards concurrently, since each mostly waits. `start` is the number of the first."""

    start: int
    plans: list[PlannedShard]

    def run(self, job: IngestJob) -> list[Shard]:
        shards = list(job.to.store.traffic.downloads().each(job.fn, self.plans, lambda plan: plan.size))
        save_record(
            job.to.store, job.to.attempt, job.fingerprint or "", IngestRecord(self.start, self.stop, shards)
        )
        return shards

    @property
    def stop(self) -> int:
        return self.start + len(self.plans)


@dataclass(frozen=True)
class Indexer:
    to: Destination
    sources: Sources
    quick: bool

    def __call__(self, plan: PlannedShard) -> Shard:
        arrays, copied = stored_arrays(self.to.schema), bytearray()
        segments = [
            self._with_copies(pieces, array.path, copied)
            for array, pieces in zip(arrays, plan.arrays, strict=True)
        ]
        linked = [
            (one, array)
            for array, some in zip(arrays, segments, strict=True)
            for one in some
            if one.source.url
        ]
        unhashed = [
            one for one, _ in linked if not (one.encoding.zarr and find_chunks(one, self.sources, self.quick))
        ]
        stretches = {stretch for one, _ in linked for stretch in _stretches(one) if stretch.length}
        if cut := next((one for one in stretches if 0 <= one.source.size < one.offset + one.length), None):
            raise DataError(f"{cut.source.url} ends before its chunks do. Check that the file is whole.")
        if not self.quick:
            self._hash(
                [one for one in unhashed if not (one.encoding.ranges and one.chunks[:, CHECKSUM].all())]
            )
            for one, array in linked:
                dtype = array.attribute.dtype
                if entries := one.encoding.entries:
                    dtype = one.encoding.dtype if entries.is_column else np.dtype(entries.value_type)
                if not one.holds_bytes and not one.encoding.keeps_values(
                    dtype
                ):  # Refused now, as by an import.
                    box = Box(one, np.empty((one.rows, *one.row_shape), dtype), checked=True)
                    ChunkReader(self.to.store, self.sources).fill([box])
        table = encode_index(arrays, segments)
        under = folders_above({parent_of(one.source.url): None for one, _ in linked})
        features = tuple(sorted({name for one, _ in linked for name in one.encoding.features}))
        shard = Shard(
            rows=plan.rows,
            key=keys.link_key(self.to.attempt, keys.random_number()),
            size=len(copied) + len(table),
            digest=digest_of([copied, table]),
            codec=LINKS,
            values_size=sum(
                segment_bytes(one, array.attribute.dtype)
                for array, some in zip(arrays, segments, strict=True)
                for one in some
            ),
            values_digest="",
            table_offset=len(copied),
            table_digest=digest_of([table]),
            link=Link(sum(one.length for one in stretches), not self.quick, under, features),
        )
        try:  # An index that readers would refuse must not be published.
            LinkIndex(table, shard, arrays, "")
        except IntegrityError as error:
            raise DataError(
                f"{len(stretches):,} chunks in {under} are more than one shard's index can list, or can't be "
                "described in it. Lower --max-object-size, or import them."
            ) from error
        self.to.store.put(shard.key, [copied + table])
        return shard

    def _with_copies(self, pieces: Sequence[Segment | bytes], name: str, copied: bytearray) -> list[Segment]:
        """Appends the copied pieces to `copied`, as chunks like any others."""
        segments = []
        for is_copied, some in groupby(pieces, lambda piece: isinstance(piece, bytes)):
            if not is_copied:
                segments += [
                    replace(one, chunks=one.chunks.copy()) for one in some if isinstance(one, Segment)
                ]
            elif data := b"".join(one for one in some if isinstance(one, bytes)):
                segments.append(self._copy(data, name, copied))
        return segments

    def _copy(self, data: bytes, name: str, copied: bytearray) -> Segment:
        step, is_plain = min(_COPIED_CHUNK_BYTES, len(data)), codec_of(self.to.compressor) == NONE
        records = np.zeros((-(-len(data) // step), 4), np.uint64)
        for record, start in zip(records, range(0, len(data), step), strict=True):
            chunk = data[start : start + step]
            if not is_plain:
                padded = np.frombuffer(chunk.ljust(step, b"\0"), np.uint8)
                chunk = encode_block(padded, 1, {**self.to.compressor, "complib": "zlib"})
            record[OFFSET], record[SIZE], record[CHECKSUM] = len(copied), len(chunk), block_checksum(chunk)
            copied += chunk
        encoding = Encoding(
            (step,), () if is_plain else ((DEFLATE, ()),), is_plain, 1, 0, np.dtype("u1"), (), (0,)
        )
        return Segment(OWN, name, encoding, (0,), (len(data),), records)

    def _hash(self, segments: Sequence[Segment]) -> None:
        """Read the segments' chunks, and put their checksums in the records."""
        listed = list(map(_stretches, segments))
        checksums = {one: 0 for some in listed for one in some if one.length}
        for requests in in_rounds(checksums, NEAR_BYTES_IN_BULK):
            wholes = [whole for whole, _ in requests]
            bodies = fetch_stretches(wholes, lambda source: self.sources.open(source.url), plain_ranges)
            for (whole, chunks), body in zip(requests, bodies, strict=True):
                for one in chunks:
                    start = one.offset - whole.offset
                    checksums[one] = block_checksum(memoryview(body)[start : start + one.length])
        for segment, some in zip(segments, listed, strict=True):
            found = [checksums.get(one, 0) for one in some]
            segment.chunks.reshape(-1, 4)[:, CHECKSUM] = np.array(found, np.uint64)


def _stretches(segment: Segment) -> list[Stretch]:
    records = segment.chunks.reshape(-1, 4).tolist()
    return [Stretch(segment.source_of(one, True), one[OFFSET], one[SIZE]) for one in records]
