"""Small pieces of English that commands, pages and alerts share."""


def counted(number: int, noun: str, plural: str = "") -> str:
    """`1 call`, `1,200 calls`."""
    return f"{number:,} {noun if number == 1 else plural or f'{noun}s'}"
