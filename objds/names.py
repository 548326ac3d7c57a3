"""Names as users give them, and as messages show them."""

from collections.abc import Iterable


def listing(names: Iterable[object], limit: int = 20) -> str:
    given = list(names)
    more = f" and {len(given) - limit:,} more" if len(given) > limit else ""
    return ", ".join(map(repr, given[:limit])) + more
