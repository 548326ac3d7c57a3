"""A second reader, written from docs/format.md. It uses nothing of objds, and favours brevity over speed."""

import bz2
import io
import itertools
import json
import re
import struct
import zlib
from pathlib import Path

import av
import h5py
import numcodecs
import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

BLOBS = ("str", "bytes", "json", "image", "mask", "video", "audio", "sparse")
FEATURES = {
    "split_rows",
    "edits",
    "links",
    "linked_zarr",
    "linked_picks",
    "linked_ranges",
    "datetimes",
    *BLOBS[4:],
}


def commits_of(folder):
    parent = None
    for path in sorted(Path(folder, "commits").iterdir()):
        raw = path.read_bytes()
        commit = json.loads(raw)
        assert commit["digest"] == xxh3_128_hexdigest(raw[raw.index(b",") + 1 :])
        assert (commit["format"], commit["parent"]) == (1, parent)
        assert set(commit["reader_features"]) <= FEATURES
        parent = commit["digest"]
        yield commit


class Version:
    """The latest. `columns` has a list of values for each attribute, and `logs` each log's stored rows."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self._clear()
        for commit in commits_of(folder):
            if commit["op"] != "gc":
                self._apply(commit)
        self.files = {name: self._fetch(file) for name, file in self._files.items()}
        stored = {one["name"]: self._column(one) for one in self.schema}
        masks = (np.frombuffer(zlib.decompress(raw), "<i8").cumsum() for _, raw in self._named("deleted"))
        deleted = {row for mask in masks for run in mask.reshape(-1, 2) for row in range(*run)}
        self.columns = {
            name: [value for row, value in enumerate(values) if row not in deleted]
            for name, values in stored.items()
        }
        self.logs = dict(log for first, raw in self._named("logs") for log in _logs(raw, first))

    def _clear(self):
        self.schema, self._shards, self._edits, self._tables, self._files = [], [], [], [], {}

    def _apply(self, commit):
        if commit["op"] == "replace":
            self._clear()
        schema, first = commit["schema"], 0
        # By each attribute's present name, what a shard holds of it.
        written = [(one, schema, {a["name"]: a["name"] for a in schema}) for one in commit["shards"]]
        if commit["op"] == "edit":
            self._edit(commit)
        elif commit["op"] == "compact":
            shards, at = [], 0
            for start, stop, count in commit["compaction"]["replaced"]:
                shards += self._shards[at:start] + written[:count]
                written, at = written[count:], stop
            self._shards, self._edits, self._tables = shards + self._shards[at:], [], []
        else:
            first = sum(one["rows"] for one, _, _ in self._shards)
            self._shards += written
        self.schema = schema
        self._tables += [(first, table) for table in commit["tables"]]
        self._files |= {file["name"]: file for file in commit["files"]}

    def _edit(self, commit):
        names = (one["name"] for one in commit["schema"])
        was, gone = dict(zip(names, commit["edit"]["was"], strict=True)), commit["edit"]["superseded"]
        now = {old: new for new, old in was.items()}
        self._shards = [
            (entry, schema, {now[old]: stored for old, stored in held.items() if old in now})
            for entry, schema, held in self._shards
        ]
        kept = [(now[old], entry) for old, entry in self._edits if old in now]
        self._edits = [one for one in kept if one[1]["files"][0]["key"] not in gone]
        self._edits += [(entry["attribute"], entry) for entry in commit["shards"]]
        self._tables = [one for one in self._tables if one[1]["key"] not in gone]

    def _column(self, attribute):
        name, values = attribute["name"], []
        for entry, schema, held in self._shards:
            values += self._read(entry, schema)[held[name]] if name in held else [None] * entry["rows"]
        edits = [entry for owner, entry in self._edits if owner == name]
        for entry in (one for one in edits if "first" in one):
            stored = self._read(entry, [{**attribute, "name": entry["name"]}])[entry["name"]]
            values[entry["first"] : entry["first"] + entry["rows"]] = stored
        for entry in (one for one in edits if "first" not in one):
            schema = [{"name": "row", "type": "int64", "shape": []}, {**attribute, "name": "value"}]
            patch = self._read(entry, schema)
            for row, value in zip(patch["row"], patch["value"], strict=True):
                values[row] = value
        return _frames(values) if attribute["type"] == "video" else values

    def _named(self, name):
        return [(first, self._fetch(table)) for first, table in self._tables if table["name"] == name]

    def _fetch(self, file):
        raw = (self.folder / file["key"]).read_bytes()
        assert (len(raw), xxh3_128_hexdigest(raw)) == (file["size"], file["digest"])
        return raw

    def _read(self, entry, schema):
        (file,) = entry["files"]
        raw, schema = self._fetch(file), sorted(schema, key=lambda one: one["name"])
        table, arrays = raw[file["table_offset"] :], [pair for one in schema for pair in _arrays_of(one)]
        assert xxh3_128_hexdigest(table) == file["table_digest"]
        if file["codec"] == "links":
            assert set(file["link"]["features"]) <= FEATURES
            decoded = _linked(raw, table, arrays, file["link"]["checked"])
        else:
            decoded = _blocks(raw, table, arrays, file["codec"])
            assert xxh3_128_hexdigest(b"".join(decoded)) == file["values_digest"]
            if file["codec"] in ("none", "zlib"):  # The others take plugins.
                with h5py.File(io.BytesIO(raw)) as shard:
                    assert decoded == [shard[path][...].tobytes() for path, _ in arrays]
        decoded = iter(np.frombuffer(data, dtype) for data, (_, dtype) in zip(decoded, arrays, strict=True))
        return {
            one["name"]: _rows(one, entry["rows"], [next(decoded) for _ in _arrays_of(one)]) for one in schema
        }


def _arrays_of(attribute):
    """The path and type of each."""
    kind = attribute["type"].partition("[")[0]
    parts = (one.replace("%", "%25") for one in attribute["name"].split("/"))
    path = "/".join(re.sub(r"^_(?=_|[cfgipv]_)", "%5F", one) for one in parts)
    special = {"bool": "u1", "bfloat16": "u2", "datetime64": "i8", "string": f"S{attribute.get('itemsize')}"}
    dtype = np.dtype("u1" if kind in BLOBS else special.get(kind, kind))
    if kind not in BLOBS and None not in attribute["shape"]:
        return [(path, dtype)]
    roles = ["offsets"] + ["shapes"] * (kind == "audio" or kind not in BLOBS)
    return [*((f"{path}/{role}", np.dtype("i8")) for role in roles), (f"{path}/values", dtype)]


def _rows(attribute, count, arrays):
    kind, _, inner = attribute["type"].rstrip("]").partition("[")
    if len(arrays) == 1:
        values = arrays[0].view(f"M8[{inner or 'ns'}]") if kind == "datetime64" else arrays[0]
        return list(values.reshape(count, *attribute["shape"]))
    rows = [arrays[-1][start:stop] for start, stop in itertools.pairwise(arrays[0])]
    if kind == "sparse":
        dense = np.zeros((count, *attribute["shape"]), inner or "float32")
        for row, target in zip(rows, dense, strict=True):
            entries = row.view([("column", "<i4"), ("value", dense.dtype)])
            np.add.at(target, entries["column"], entries["value"])
        return list(dense)
    if len(arrays) == 2:
        return [row.tobytes() for row in rows]
    pairs = zip(rows, arrays[1].reshape(count, -1).tolist(), strict=True)
    return [(row.tobytes(), shape) if kind == "audio" else row.reshape(shape) for row, shape in pairs]


def _logs(raw, first):
    (count,) = struct.unpack_from("<q", raw)
    names = io.BytesIO(raw[8 + 24 * count :])
    for start, stop, size in struct.iter_unpack("<3q", raw[8 : 8 + 24 * count]):
        yield names.read(size).decode(), (first + start, first + stop)


def _unshuffled(data, width):
    return np.frombuffer(data, "u1").reshape(width, -1).T.tobytes()


def _blocks(raw, table, arrays, codec):
    assert struct.unpack_from("<8sQ", table) == (b"OBJDSBT1", len(arrays))
    end, found = 16 + 16 * len(arrays), []
    blocks = struct.iter_unpack("<3Q", table[end:])
    for (size, step), (_, dtype) in zip(struct.iter_unpack("<2Q", table[16:end]), arrays, strict=True):
        data = b""
        for offset, length, checksum in itertools.islice(blocks, -(-size // step)):
            block = raw[offset : offset + length]
            assert xxh3_64_intdigest(block) == checksum
            if codec == "blosc":
                block = numcodecs.Blosc().decode(block)
            elif codec != "none":
                width = 1 if dtype.kind == "S" else dtype.itemsize
                block = _unshuffled({"zlib": zlib, "bzip2": bz2}[codec].decompress(block), width)
            data += block
        found.append(data[:size])
    return found


def _linked(raw, table, arrays, checked):
    magic, count, _, packed, _ = struct.unpack_from("<8s4Q", table)
    assert (magic, count) == (b"OBJDSLX1", len(arrays))
    start = 40 + 8 * count
    document = json.loads(zlib.decompress(table[start : start + packed]))
    numbers = np.frombuffer(_unshuffled(zlib.decompress(table[start + packed :]), 8), "<u8")
    gaps, sizes, masks, checksums = numbers.reshape(4, -1)
    chunks = np.stack([(gaps + sizes).cumsum() - sizes, sizes, masks, checksums], 1).tolist()

    def stored(url, zarr, chunk):
        offset, size, mask, checksum = chunk
        if zarr:
            places = map(str, np.unravel_index(mask, zarr["grid"]))
            url = Path(url).parent / (zarr["prefix"] + zarr["separator"].join(places))
        data = (Path(url).read_bytes() if url else raw)[offset : offset + size]
        assert xxh3_64_intdigest(data) == checksum or (url and not checked)
        return data

    found = []
    for segments, (_, dtype) in zip(document["arrays"], arrays, strict=True):
        found.append(b"")
        for source, _, number, origin, extent, first in segments:
            url, encoding = document["sources"][source][0], document["encodings"][number]
            if encoding.get("ranges"):
                found[-1] += b"".join(stored(url, None, one) for one in chunks[first : first + extent[0]])
                continue
            zarr = encoding.get("zarr")
            own = ((one[1] and stored(url, zarr, one), one[2]) for one in chunks[first:])
            values = _box(encoding, origin, extent, own)
            if not (entries := encoding.get("entries")):
                found[-1] += (values.astype(dtype) if url else values).tobytes()
            elif entries[0]:
                columns = np.take(entries[2], values) if entries[2] else values
            else:
                found[-1] += np.rec.fromarrays([columns, values], formats=["<i4", entries[1]]).tobytes()
    assert tuple(map(len, found)) == struct.unpack_from(f"<{count}Q", table, 40)
    return found


def _box(encoding, origin, extent, chunks):
    shape, field = encoding["chunk"], (encoding["dtype"], tuple(encoding["field_shape"]))
    item = np.dtype(
        {
            "names": ["field"],
            "formats": [field],
            "offsets": [encoding["field_offset"]],
            "itemsize": encoding["item_bytes"],
        }
    )
    wanted = [np.arange(start, start + size) for start, size in zip(origin, extent, strict=True)]
    box, count = np.zeros(extent, item), int(np.prod(shape))
    for place in itertools.product(
        *(np.unique(one // step) for one, step in zip(wanted, shape, strict=True))
    ):
        data, mask = next(chunks)
        data = _unfiltered(encoding, data, mask) if data else bytes.fromhex(encoding["fill"]) * count
        chunk = np.frombuffer(data.ljust(count * item.itemsize, b"\0"), item).reshape(shape)
        inside = [one // step == at for one, step, at in zip(wanted, shape, place, strict=True)]
        within = [one[chosen] % step for one, chosen, step in zip(wanted, inside, shape, strict=True)]
        box[np.ix_(*inside)] = chunk[np.ix_(*within)]
    for axis, indices in encoding.get("picks", []):
        box = box.take(indices, axis)
    values = box.transpose(encoding["axes"])["field"]
    return _unpacked(values, **encoding["decoding"]) if encoding["decoding"] else values


def _unfiltered(encoding, data, mask):
    if zarr := encoding.get("zarr"):
        for codec in reversed(zarr["codecs"]):
            data = numcodecs.get_codec(json.loads(codec)).decode(data)
        return bytes(data)
    for place, (number, parameters) in reversed(list(enumerate(encoding["filters"]))):
        if not mask >> place & 1:
            data = {1: zlib.decompress, 2: lambda data, by=parameters: _unshuffled(data, *by)}[number](data)
    return data


def _unpacked(stored, type, unsigned, missing, least, most, scale, offset):
    stored = stored.astype(f"u{stored.itemsize}") if unsigned else stored
    if not type.startswith("float"):
        return stored
    is_missing = np.isin(stored, list(map(float, missing)))
    is_missing |= stored < float(-np.inf if least is None else least)
    is_missing |= stored > float(np.inf if most is None else most)
    return np.where(is_missing, np.nan, stored * np.float64(scale) + np.float64(offset)).astype(type)


def _frames(rows):
    groups, frames = {}, []
    for at, row in enumerate(map(io.BytesIO, rows)):
        frame, count = _take("<HB", row)
        needed = [_take("<HI", row) for _ in range(count)]
        for back, tag in needed:
            if not back:
                groups[at, tag] = io.BytesIO(row.read(*_take("<I", row)))
        frames.append(_frame([groups[at - back, tag] for back, tag in needed], frame))
    return frames


def _frame(groups, wanted):
    decoder, pictures = None, []
    for group in groups:
        group.seek(0)
        tag, size, entries, *_ = _take("<2I4H", group)
        kind, _, orientation, colorspace, color_range, _ = _take(
            "<5Bf", codec := io.BytesIO(group.read(size))
        )
        listed = [_take("<IH", group) for _ in range(entries)]
        packets = [group.read(size) for size, _ in listed]
        assert xxh3_64_intdigest(b"".join(packets)) % 2**32 == tag
        if decoder is None:
            decoder = av.CodecContext.create(("h264", "hevc", "vp9", "libdav1d", "png")[kind], "r")
            decoder.extradata = codec.read() or None
        for packet, (_, shown) in zip(map(av.Packet, packets), listed, strict=True):
            packet.pts = shown if group is groups[-1] else 65535
            pictures += decoder.decode(packet)
    (picture,) = (one for one in pictures + decoder.decode(None) if one.pts == wanted)
    picture.colorspace, picture.color_range = colorspace, color_range
    pixels = picture.to_ndarray(format="rgb24")
    pixels = pixels.swapaxes(0, 1) if orientation & 1 else pixels
    return pixels[:: -1 if orientation & 2 else 1, :: -1 if orientation & 4 else 1]


def _take(layout, file):
    return struct.unpack(layout, file.read(struct.calcsize(layout)))
