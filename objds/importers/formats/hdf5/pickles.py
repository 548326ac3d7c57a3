"""Reads the plain values in a pickle by looking at its opcodes. Nothing is imported, called or built."""

import pickletools
from dataclasses import dataclass
from typing import Any

_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


@dataclass(eq=False)
class Call:
    """Stands for what unpickling would have made."""

    name: str
    arguments: Any = ()
    state: Any = None


def plain_values(pickled: bytes) -> Any:
    """Numbers, text, lists, tuples and dicts, with a `Call` for any other object. Raises ValueError."""
    stack: list[Any] = []
    below: list[list[Any]] = []
    memo: dict[Any, Any] = {}

    def since_mark() -> list[Any]:
        nonlocal stack
        items, stack = stack, below.pop()
        return items

    def last(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    try:
        for opcode, argument, _ in pickletools.genops(pickled):
            made: Any
            match name := opcode.name:
                case "MEMOIZE" | "PUT" | "BINPUT" | "LONG_BINPUT":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                    continue
                case "PROTO" | "FRAME" | "STOP":
                    continue
                case "MARK":
                    below.append(stack)
                    stack = []
                    continue
                case "GET" | "BINGET" | "LONG_BINGET":
                    made = memo[argument]
                case "EMPTY_LIST" | "LIST":
                    made = since_mark() if name == "LIST" else []
                case "EMPTY_DICT" | "DICT":
                    made = _pairs(since_mark() if name == "DICT" else [])
                case "TUPLE" | "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    made = tuple(since_mark() if name == "TUPLE" else last(_TUPLE_SIZES[name]))
                case "APPEND" | "APPENDS":
                    items = last(1) if name == "APPEND" else since_mark()
                    (made := stack.pop()).extend(items)
                case "SETITEM" | "SETITEMS":
                    items = last(2) if name == "SETITEM" else since_mark()
                    (made := stack.pop()).update(_pairs(items))
                case "GLOBAL" | "STACK_GLOBAL":
                    made = Call(".".join(argument.split() if argument else last(2)))
                case "REDUCE" | "NEWOBJ":
                    function, arguments = last(2)
                    made = Call(function.name, arguments)
                case "BUILD":
                    made, state = last(2)
                    made.state = state
                case _ if name in _CONSTANTS:
                    made = _CONSTANTS[name]
                case _ if any(word in name for word in _LITERALS):
                    made = argument
                case _:
                    raise ValueError(f"it holds the opcode {name}")
            stack.append(made)
        return stack.pop()
    except (LookupError, AttributeError, TypeError, RecursionError) as error:
        raise ValueError(f"it is malformed ({error!r:.60})") from None


def _pairs(items: list[Any]) -> dict[Any, Any]:
    if any(isinstance(key, tuple) for key in items[::2]):  # Hashing nested tuples can take for ever.
        raise ValueError("it holds a dict with tuples as keys")
    return dict(zip(items[::2], items[1::2], strict=True))
