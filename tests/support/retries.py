"""Tells from a store's retries what it waited for, which a clock can't on a busy machine."""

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
