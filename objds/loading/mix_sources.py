"""The state of each source of a mix: at its start, with its part of the cache, or as it was saved."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from objds.errors import ConfigError
from objds.format.digest import digest_of
from objds.loading.source_cursor import SourceCursor
from objds.sampling.forecast import DEFAULT_SHUFFLE_SHARDS, default_shuffle_shards, shards_held
from objds.sampling.mixing import Progress
from objds.sampling.shares import share_out
from objds.sampling.state import State
from objds.views.mixed import MixedItems

_FEWEST_SHARDS = 3


def first_states(
    items: MixedItems,
    cursors: Sequence[SourceCursor],
    sources: Sequence[int],
    mix: State,
    most_shards: int | None,
    room: int | None,
) -> list[State]:
    """These sources divide `most_shards` and so many bytes of cache, by their weights."""
    shares, sizes = (
        items.largest_shares[list(sources)],
        [cursors[one].sizes(cursors[one].grouped) for one in sources],
    )
    totals = np.array([one.sum() for one in sizes])
    widths = share_out(most_shards or DEFAULT_SHUFFLE_SHARDS, shares, 1, [len(one) for one in sizes])
    least = [_FEWEST_SHARDS * one.max() for one in sizes]
    budgets = totals if room is None else share_out(room, shares, least, totals)
    states = []
    for source, its, width, budget in zip(sources, sizes, widths.tolist(), budgets.tolist(), strict=True):
        lanes = mix.lanes if most_shards is None else min(mix.lanes, _power_of_two(width))
        if budget < its.sum():
            budget -= budget // 4  # A pass can't be narrowed later, when another source joins.
            lanes = min(lanes, _power_of_two(shards_held(its, budget) // 2))
            width = min(width, default_shuffle_shards(its, budget, lanes))
        seed = _seed(mix, items.names[source])
        states.append(cursors[source].first_state(mix.shuffle, seed, lanes, max(width, lanes)))
    return states


def resumed_states(
    items: MixedItems,
    cursors: Sequence[SourceCursor],
    mix: State,
    saved: Mapping[str, Progress],
    most_shards: int | None,
    room: int | None,
) -> list[State]:
    """Each source goes on from where it was. A new one starts in the room that those leave."""
    states = {
        source: _resumed(cursors[source], mix, name, saved[name])
        for source, name in enumerate(items.names)
        if name in saved
    }
    if mix.content != items.digest:  # Those that have given nothing yet take their part by the new weights.
        states = {source: one for source, one in states.items() if one.epoch or one.position}
    if new := [source for source in range(len(cursors)) if source not in states]:
        if room is not None:
            room -= sum(_open_bytes(cursors[one], states[one]) for one in states if items.largest_shares[one])
        states |= zip(new, first_states(items, cursors, new, mix, most_shards, room), strict=True)
    return [states[source] for source in range(len(cursors))]


def _resumed(cursor: SourceCursor, mix: State, name: str, saved: Progress) -> State:
    snapshot, (dataset_id, content, view) = cursor.items.storage.snapshot, saved.digests
    content, views = _whole(content, [snapshot.content, *snapshot.earlier_rows]), [cursor.items.digest]
    if content in snapshot.earlier_rows:
        views.append(cursor.items.before(snapshot.earlier_rows[content]).digest)
    try:
        state = State(
            _whole(dataset_id, [snapshot.dataset_id]),
            saved.version,
            content,
            _whole(view, views),
            saved.rows,
            mix.shuffle,
            _seed(mix, name),
            min(saved.lanes, mix.lanes),
        )
        place = replace(state, epoch=saved.epoch, position=saved.position)
        return cursor.resumed(replace(place, shuffle_shards=saved.shuffle_shards or None))
    except ConfigError as error:
        raise ConfigError(
            f"The source {name!r} can't resume. {error} Under a new name it starts afresh."
        ) from None


def _whole(short: str, digests: Iterable[str]) -> str:
    return next((one for one in digests if one.startswith(short)), short)


def _open_bytes(cursor: SourceCursor, state: State) -> int:
    sizes = np.sort(cursor.sizes(cursor.grouped_in(state)))
    return int(sizes[-1 - (state.shuffle_shards or 1) :].sum())


def _seed(mix: State, name: str) -> int:
    """By name, so that two sources of one size aren't read in step, and none depends on the others."""
    return int(digest_of([f"{mix.seed} {name!a}".encode()])[:15], 16)


def _power_of_two(at_most: int) -> int:
    return 1 << max(0, at_most.bit_length() - 1)
