"""Sources whose rows say where they are from, and what any mix of them must look like."""

from collections import Counter

from objds.torch import DataLoader, Dataset
from tests.support.numbered import joined, numbers_in, save_numbered

APART = 10**6
"""The n-th source's rows are numbered from n times this."""


def save_sources(location, sizes, rows_per_shard=16, **options):
    return {
        name: save_numbered(location, rows, rows_per_shard, name=name, first=source * APART, **options)
        for source, (name, rows) in enumerate(sizes.items())
    }


def opened(configs, kind=Dataset, **options):
    return {name: kind(config, **options) for name, config in configs.items()}


def steps_of(mix, batch_size, ranks=1, state=None, shuffle=True, **options):
    """One epoch's steps, each as a list of the ranks' batches; and the state after it."""
    each = []
    for rank in range(ranks):
        loader = DataLoader(mix, batch_size, shuffle, rank=rank, world_size=ranks, **options)
        if state is not None:
            loader.load_state_dict(state)
        each.append(numbers_in(loader))
    return [list(step) for step in zip(*each, strict=True)], loader.state_dict()


def flat(steps):
    return joined(joined(steps))


def passes_in(numbers, source, size):
    """A source's rows, cut into passes, of which none may repeat a row."""
    own = [number - source * APART for number in numbers if number // APART == source]
    passes = [own[at : at + size] for at in range(0, len(own), size)]
    assert all(len(set(one)) == len(one) and max(one) < size for one in passes)
    return passes


def worst_error(numbers, shares_at):
    """How far a source is from its share, over all prefixes."""
    wanted, given, worst = Counter(), Counter(), 0
    for position, number in enumerate(numbers):
        given[number // APART] += 1
        wanted.update(dict(enumerate(shares_at(position))))
        worst = max(worst, *(abs(given[source] - wanted[source]) for source in wanted))
    return worst
