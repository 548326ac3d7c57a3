"""Finds a framework's call on the stack, for where a framework has no hook and tells a loader nothing."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames_in(*modules: str) -> Iterator[FrameType]:
    """The calls that led here from code in these modules, innermost first."""
    frame = sys._getframe(1) if any(map(sys.modules.get, modules)) else None
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def function_of(frame: FrameType) -> str:
    """A frame's function, such as "accelerate.accelerator.Accelerator.prepare".

    A comprehension counts as its function.
    """
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname.partition('.<locals>')[0]}"
