"""Make a user's text safe to show."""


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
