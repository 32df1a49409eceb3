"""Sizes and users' text, as they are shown."""


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return (
                f"{count / size:.2f} {unit}" if count < 10 * size else f"{count / size:.0f} {unit}"
            )
    return f"{count:.0f} B"


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
