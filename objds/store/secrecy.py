"""Keeps keys out of pickles and YAML dumps, except those that carry an object to another process of the job."""

import secrets
import sys
from types import FrameType, FunctionType
from typing import Any

KEYS = ("access_key", "secret_key", "session_token")
_RECEIPT = "_withheld"

# An object isn't told where its pickle goes, so the caller shows it. Any other caller may be writing a file.
_SENDERS = {
    "copy": ("copy", "deepcopy"),
    "multiprocessing.reduction": ("dump", "dumps"),
    "multiprocess.reduction": ("dump", "dumps"),
    "joblib.externals.loky.backend.reduction": ("dump", "dumps"),
    "torch.distributed.distributed_c10d": ("_object_to_tensor",),
    "ray._private.serialization": ("serialize", "pickle_dumps"),
    "ray._common.serialization": ("pickle_dumps",),
    "ray.cloudpickle": ("dumps_debug",),
    "ray.util.client.client_pickler": ("dumps_from_client",),
    "ray.util.client.server.server_pickler": ("dumps_from_server",),
    "objds.write.ingest.local": ("_dumps",),
}

_withheld: dict[str, dict[str, Any]] = {}
"""What was left out of pickles, by the random receipt that they hold instead."""


def is_being_sent() -> bool:
    """Whether the pickle under way is a copy, or goes straight to another process."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in _SENDERS.get(frame.f_globals.get("__name__", ""), ()):
        frame = frame.f_back
    return frame is not None


def without_keys(state: dict[str, Any]) -> dict[str, Any]:
    """The settings with a receipt in place of their keys, which only this process and its forks can redeem."""
    keys = {name: state[name] for name in KEYS if state[name]}
    if _may_hold_keys(state["credentials"]):
        keys["credentials"] = state["credentials"]
    if not keys:
        return state
    receipt = next((one for one, kept in _withheld.copy().items() if kept == keys), secrets.token_hex(16))
    _withheld[receipt] = keys
    return state | dict.fromkeys(keys) | {_RECEIPT: receipt}


def with_keys(state: dict[str, Any]) -> dict[str, Any]:
    """Undoes `without_keys`. In another process the settings stay without, and the environment's keys apply."""
    settings = dict(state)
    receipt = settings.pop(_RECEIPT, "")
    return settings | _withheld.get(receipt, {})


def _may_hold_keys(credentials: Any) -> bool:
    if isinstance(credentials, FunctionType | type):  # One that can be imported is pickled as its name.
        return "<" in credentials.__qualname__ or credentials.__module__ == "__main__"
    return not isinstance(credentials, str | None)
