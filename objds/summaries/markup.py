"""HTML built as a tree, so that stored text can only ever be text."""

import re
from xml.etree.ElementTree import Element

Child = Element | str | None

# Control characters, those that reverse the text around them, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """`tag("div.card", ...)` is a div of the class card. A child that is None is left out."""
    name, *classes = name.split(".")
    given = attributes | ({"class": " ".join(classes)} if classes else {})
    element = Element(name, {key.replace("_", "-"): _printable(str(value)) for key, value in given.items()})
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + _printable(child)
        elif child:
            element.text = (element.text or "") + _printable(child)
    return element


def cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 1]}…"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
