"""Tells from a store's retries what it waited for, which a clock can't on a busy machine."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from objds.store.retry import Patience

RETRIED, GAVE_UP = True, False


@contextmanager
def failed_attempts():
    """A list with RETRIED or GAVE_UP for each attempt that fails or times out meanwhile."""
    pause, outcomes = Patience.pause, []

    def noting(*arguments, **options):
        outcomes.append(outcome := pause(*arguments, **options))
        return outcome

    with mock.patch.object(Patience, "pause", noting):
        yield outcomes


@contextmanager
def giving_up_soon():
    """After two retries. A short timeout would also fail sound requests on a busy machine."""
    pause, retries = Patience.pause, Counter()

    def counting(patience, *arguments, **options):
        retries[patience] += 1
        return retries[patience] <= 2 and pause(patience, *arguments, **options)

    with mock.patch.object(Patience, "pause", counting):
        yield
