"""States of order version 1, and the batches that followed them. Run with release 4b51780 to write them."""

import json
import os
import tempfile
from itertools import islice
from pathlib import Path

from objds import Reader
from objds.torch import DataLoader, Dataset
from tests.support.numbered import save_numbered

PATH = Path(__file__).parent / "released/order-1.json"
KINDS = ("loader", "shuffle", "random")


def dataset(folder):
    for first, rows, rows_per_shard in [(0, 150, 11), (150, 53, 4)]:
        config = save_numbered({"endpoint": folder}, rows, rows_per_shard, first=first)
    return config


def made(config, kind):
    """The second node's first rank. LOCAL_WORLD_SIZE must be 2."""
    options = {"seed": 5, "lanes": 8, "rank": 2, "world_size": 4}
    if kind == "loader":
        return DataLoader(Dataset(config), 3, True, **options)
    return Reader(config).batches(3, kind, ranks_per_node=2, **options)


def three_epochs(source):
    if isinstance(source, DataLoader):
        return [number for _ in range(3) for numbers, _ in source for number in numbers.tolist()]
    return [number for batch, _ in islice(source, 45) for number in batch["number"].tolist()]


if __name__ == "__main__":
    os.environ["LOCAL_WORLD_SIZE"], saved = "2", {}
    with tempfile.TemporaryDirectory() as scratch:
        config = dataset(scratch)
        for kind in KINDS:
            list(islice(source := made(config, kind), 5))
            state, resumed = source.state_dict(), made(config, kind)
            resumed.load_state_dict(state)
            saved[kind] = {"state": state, "rows": three_epochs(resumed)}
    PATH.write_text(json.dumps(saved) + "\n")
