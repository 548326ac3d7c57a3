"""Jobs of those that read HDF5 files where they lie, other than objds."""

import io
import mmap
import shutil
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py

from benchmarks import bare
from benchmarks.contenders import module_of
from benchmarks.jobs.epochs import Epochs


def index(setting, **options):
    module_of(setting.contender).index(setting, **options)
    yield {}


def cold(setting, whole=False, **options):
    """Seconds for an epoch. Unless `whole`, the rest is taken to come at the rate of the time box's second half."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    while True:
        start = time.perf_counter()
        epochs = Epochs(module_of(setting.contender).in_place(setting, **options), setting.workload)
        rows = epochs.read()[0] if whole else epochs.read(setting.seconds / 2)[0]
        more, took = (0, 0) if epochs.finished_epoch else epochs.read(setting.seconds / 2)
        seconds, left = time.perf_counter() - start, setting.workload.rows - rows - more
        del epochs
        yield {"value": seconds + (left and left * took / more), "seconds": seconds}


def download_and_inflate(setting, objects):
    """Seconds to copy the files to the disk, and then to inflate their chunks on a thread each."""

    def inflate(path, chunks):
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            for offset, size in chunks:
                zlib.decompress(data[offset : offset + size], bufsize=setting.workload.row_bytes)

    places = list(map(_chunks_in, setting.workload.files())) if setting.workload.name == "gzip" else []
    while True:
        folder, start = setting.new_folder(), time.perf_counter()
        bare.download(objects, folder)
        download = time.perf_counter() - start
        with ThreadPoolExecutor(len(objects)) as pool:
            list(pool.map(inflate, (folder / one.key for one in objects), places))
        seconds = time.perf_counter() - start
        shutil.rmtree(folder)
        yield {"value": seconds, "seconds": seconds, "download": download}


def _chunks_in(data):
    chunks = []
    with h5py.File(io.BytesIO(data)) as file:
        file["values"].id.chunk_iter(lambda chunk: chunks.append((chunk.byte_offset, chunk.size)))
    return chunks
