"""Numbers and text as people read them."""


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number_text(number: float | None) -> str:
    """A number as text: integers in full, floats to four digits or their whole part, and a dash for None."""
    if number is None:
        return "-"
    if isinstance(number, int):
        return f"{number:,}"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:z.4g}"


def share_text(part: int, whole: int) -> str:
    share = part / max(whole, 1)
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def printable(text: str) -> str:
    """The text with its control characters escaped, so that they don't act on a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
