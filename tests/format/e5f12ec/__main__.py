"""Wrote `released/e5f12ec`, in a checkout of that release with PyTables 3.12. It is never written again."""

import json
import lzma
import os
import shutil
import tempfile
from pathlib import Path

from tests.format.e5f12ec import checkpoints, datasets, states
from tests.format.e5f12ec.files import FOLDER
from tests.support.minio import OwnServer

with tempfile.TemporaryDirectory() as scratch:
    os.environ["OBJDS_CACHE"] = f"{scratch}/cache"
    store = Path(scratch, "store")
    states.write_datasets(store)
    recorded = checkpoints.write(store, Path(scratch))
    with OwnServer(Path(scratch)) as minio:
        recorded |= {"datasets": datasets.write(store, minio), "states": states.record(store)}
    FOLDER.mkdir(exist_ok=True)
    shutil.make_archive(FOLDER / "store", "xztar", store, owner="root", group="root")
    (FOLDER / "recorded.json.xz").write_bytes(lzma.compress(json.dumps(recorded).encode()))
