"""A loader's saved state. It is stored data: later releases must resume from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, get_args

import numpy as np

from objds.errors import ConfigError, FormatError
from objds.sampling.arrays import numbers_in
from objds.sampling.orders import GlobalOrder, Mode, Order
from objds.sampling.permutation import Ints
from objds.sampling.pieces import PieceOrder
from objds.sampling.released.lanes import LaneOrder

ORDER_VERSION = 3
MOST_LANES = 2**16
ADVICE = "Pass what state_dict() of an objds loader returned."
# With fewer, an epoch would have almost nothing to reorder.
FEWEST_ROWS_PER_LANE = 8


@dataclass(frozen=True)
class State:
    """Which rows, in which order, and how many of them all ranks together have consumed in this epoch."""

    dataset_id: str
    version: int
    content: str
    view: str
    rows: int
    shuffle: Mode
    seed: int
    lanes: int
    epoch: int = 0
    position: int = 0
    shuffle_shards: int | None = None
    """How many pieces are open, where they keep to the shards' borders. In order 2, each is a shard."""
    piece: int | None = None
    """How many units a piece holds. With neither of the two, each lane reads one shard at a time: order 1."""
    order_version: int = ORDER_VERSION
    """The order's version in the release that began the run."""

    def __post_init__(self) -> None:
        if not (0 < self.lanes <= MOST_LANES and self.lanes & (self.lanes - 1) == 0):
            raise ConfigError(f"lanes must be a power of two from 1 to {MOST_LANES}, not {self.lanes}.")
        if self.shuffle_shards is not None and not self.lanes <= self.shuffle_shards < 2**63:
            raise ConfigError(f"The state has {self.lanes} lanes and only {self.shuffle_shards} open shards.")
        if self.piece is not None and not 0 < self.piece < 2**62:
            raise ConfigError(f"The state's pieces have {self.piece} rows. {ADVICE}")
        if not -(2**63) <= self.seed < 2**64:
            raise ConfigError(f"seed must fit in 64 bits, which {self.seed} doesn't.")
        if not 0 <= self.epoch < 2**63:
            raise ConfigError(f"epoch must be from 0 to 2**63 - 1, not {self.epoch}.")
        if not 0 <= self.position <= self.rows:
            raise ConfigError(f"The state's position, {self.position}, is outside its {self.rows} rows.")
        if self.shuffle not in get_args(Mode):
            raise ConfigError(f"The state's shuffle mode, {self.shuffle!r}, is none of {get_args(Mode)}.")

    def order(self, ends: Ints) -> Order:
        """This epoch's order, over shards with this running count of rows."""
        if self.shuffle == "none" or not len(ends):
            return Order(ends)
        size = int(ends[-1])
        if self.shuffle == "global" or size < FEWEST_ROWS_PER_LANE * self.lanes:
            return GlobalOrder(ends, self.seed, self.epoch)
        if self.piece is not None:
            if self.shuffle_shards is None:
                return PieceOrder(size, self.seed, self.epoch, self.lanes, self.piece)
            ends = _cut_into_pieces(ends, self.piece)
        return LaneOrder(ends, self.seed, self.epoch, self.lanes, self.shuffle_shards)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_dict(cls, saved: object) -> "State":
        saved = require_known_version(saved)
        if "sources" in saved:
            raise ConfigError("The state is from a mix, and this loader reads one dataset.")
        has_width = saved["order_version"] == 2 and saved.get("shuffle") == "lanes"
        is_given = {"shuffle_shards": has_width or "shuffle_shards" in saved, "piece": "piece" in saved}
        if saved["order_version"] > 2 and saved.get("shuffle") == "lanes" and not any(is_given.values()):
            is_given["piece"] = True
        known = [one for one in fields(cls) if is_given.get(one.name, True)]
        for field in known:
            if type(saved.get(field.name)) is not (str if field.type in (str, Mode) else int):
                raise ConfigError(f"The state's {field.name!r} is missing or of the wrong type. {ADVICE}")
        return cls(**{field.name: saved[field.name] for field in known})

    def check_resumes(self, saved: "State") -> None:
        """Refuse a state that counts other rows than these."""
        if saved.dataset_id != self.dataset_id:
            raise ConfigError(
                f"The state is from another dataset (id {saved.dataset_id!r}; this one is "
                f"{self.dataset_id!r}). Open that dataset with version={saved.version}, or start afresh."
            )
        if saved.content != self.content:
            raise ConfigError(
                f"The state is from version {saved.version} of this dataset, and version {self.version} "
                f"holds other rows. Open the dataset with version={saved.version} to resume, or leave the loader's "
                "state out and begin another epoch."
            )
        if (saved.view, saved.rows) != (self.view, self.rows):
            edited = f" If an edit has changed lengths since, open version={saved.version}."
            raise ConfigError(
                f"The state is from another view of this dataset ({saved.rows} rows, {saved.view!r}; this "
                f"one has {self.rows} rows, {self.view!r}). Apply the same select() and filter() to resume, and "
                "the same arguments of Packed, Windows, max_tokens or group_by."
                + edited
                * (saved.version != self.version)
            )

    def require_shuffle(self, saved: "State") -> None:
        if saved.shuffle != self.shuffle:
            raise ConfigError(
                f"The state was saved with shuffle={_ARGUMENT[saved.shuffle]!r}, and this loader has "
                f"shuffle={_ARGUMENT[self.shuffle]!r}. Use the same to resume."
            )


def _cut_into_pieces(ends: Ints, piece: int) -> Ints:
    sizes = np.diff(ends, prepend=0)
    counts = -(-sizes // piece)
    nth = numbers_in(np.ones_like(counts), counts)
    cut: Ints = np.minimum((ends - sizes).repeat(counts) + nth * piece, ends.repeat(counts))
    return cut


def require_known_version(saved: object) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping) or "order_version" not in saved:
        raise ConfigError(f"This {type(saved).__name__} is not a loader's state. {ADVICE}")
    if saved["order_version"] not in range(1, ORDER_VERSION + 1):
        raise FormatError(
            f"The state has order version {saved['order_version']!r}, and this objds knows "
            f"up to {ORDER_VERSION}. Upgrade objds to resume from it."
        )
    return saved


_ARGUMENT: dict[Mode, bool | str] = {"none": False, "lanes": True, "global": "global"}


def shuffle_mode(shuffle: object) -> Mode:
    for mode, argument in _ARGUMENT.items():
        if not getattr(shuffle, "ndim", 0) and argument == (False if shuffle is None else shuffle):
            return mode
    raise ConfigError(f"shuffle must be False, True or 'global', not {shuffle!r}.")
