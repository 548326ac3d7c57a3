"""Rounds in which every rank tells rank 0 something, and rank 0 answers each. All of it is JSON."""

import json
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from objds import errors
from objds.errors import ConfigError, ObjdsError, UnavailableError
from objds.ranks import launcher_variable
from objds.torch.distributed import meet

_LONGEST_PAUSE = 0.05
_PART_BYTES = 4 * 2**20  # TCPStore drops the connection over a value of 8 MiB.

Outcome = tuple[Any, Exception | None]


class RankGroup:
    """The ranks, for one save or load.

    They talk through the process group's store: collectives would pickle, and on a background thread they would
    get mixed up with the model's.
    """

    def __init__(self, distributed: bool) -> None:
        self.rank, self.size, self._round = 0, 1, 0
        if distributed and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            try:
                self._store, self._turn = meet("checkpoints")
            except (RuntimeError, TimeoutError) as error:
                raise ConfigError(
                    f"Not all {self.size} ranks came to save or load within the process group's timeout. "
                    "Checkpoints that only one rank uses need distributed=False."
                ) from error
        elif distributed and (launcher_variable("WORLD_SIZE") or 1) > 1:
            raise ConfigError(
                "This job has several ranks but no process group. Start the group first, or pass "
                "distributed=False if only this process uses these checkpoints."
            )

    def agree(self, work: Callable[[], object]) -> None:
        """Do the work on every rank, and raise on all if it fails on one."""

        def tell() -> None:
            work()

        self.exchange(tell, lambda told: told)

    def exchange(self, tell: Callable[[], Any], answer: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """This rank's part of what rank 0 answers. An error of either function is raised on every rank."""
        if self.size == 1:
            return answer([json.loads(json.dumps(tell()))])[0]
        self._round += 1
        told, error = _outcome(tell)
        message = {"value": told, "error": self._described(error)}
        if self.rank:
            self._send(f"from/{self.rank}", message)
            reply = self._receive(f"to/{self.rank}")
        else:
            reply, later_error = self._answer_all(json.loads(json.dumps(message)), answer)
            error = error or later_error
        if error is not None:
            raise error
        if reply["error"]:
            kind, text = reply["error"]
            raise getattr(errors, kind)(text)
        return reply["value"]

    def _answer_all(self, own: Any, answer: Callable[[list[Any]], Sequence[Any]]) -> Outcome:
        others = range(1, self.size)
        messages = [own, *(self._receive(f"from/{rank}") for rank in others)]
        failure = next((one["error"] for one in messages if one["error"]), None)
        values, error = (None, None) if failure else _outcome(lambda: answer([m["value"] for m in messages]))
        failure = failure or self._described(error)
        replies = [{"value": value, "error": failure} for value in values or [None] * self.size]
        for rank in others:
            self._send(f"to/{rank}", replies[rank])
        for rank in others:  # This process may host the store, which must last until they have read.
            self._wait_for(f"to/{rank}", present=False)
        return replies[0], error

    def _described(self, error: Exception | None) -> tuple[str, str] | None:
        if error is None:
            return None
        known = next((kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__), None)
        text = str(error) if known else f"{type(error).__name__}: {error}"
        return (known or ObjdsError).__name__, f"Rank {self.rank}: {text}"

    def _send(self, name: str, message: Any) -> None:
        """The first part goes last, and says how many there are."""
        raw = zlib.compress(json.dumps(message).encode(), 1)
        first, *others = (raw[at : at + _PART_BYTES] for at in range(0, len(raw), _PART_BYTES))
        for number, part in enumerate(others):
            self._store.set(self._key(f"{name}/{number}"), part)
        self._store.set(self._key(name), b"%d %b" % (len(others), first))

    def _receive(self, name: str) -> Any:
        self._wait_for(name, present=True)
        others, _, first = self._store.get(self._key(name)).partition(b" ")
        keys = [self._key(f"{name}/{number}") for number in range(int(others))]
        raw = b"".join([first, *map(self._store.get, keys)])
        for key in (*keys, self._key(name)):
            self._store.delete_key(key)
        return json.loads(zlib.decompress(raw))

    def _wait_for(self, name: str, present: bool) -> None:
        # A blocking get would keep the store's one connection from the main thread, and hold up Ctrl-C.
        seconds, pause = self._store.timeout.total_seconds(), 0.0005
        deadline = time.monotonic() + seconds
        while self._store.check([self._key(name)]) != present:
            if time.monotonic() > deadline:
                raise UnavailableError(
                    f"Rank {0 if self.rank else name.partition('/')[2]} did not answer within the process "
                    f"group's timeout of {seconds:g} s."
                )
            time.sleep(pause)
            pause = min(1.5 * pause, _LONGEST_PAUSE)

    def _key(self, name: str) -> str:
        return f"{self._turn}/{self._round}/{name}"


def _outcome(work: Callable[[], Any]) -> Outcome:
    try:
        return work(), None
    except Exception as error:
        return None, error
