"""A peer's packs, from documents in memory."""

from benchmarks.contenders import module_of
from benchmarks.documents import documents, timed_epochs


def peer(setting, count, method):
    packs = module_of(setting.contender).packs(documents(count), method)
    yield from timed_epochs(lambda: packs, count, setting.seconds / 3)
