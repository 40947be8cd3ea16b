"""Text from users and files, made safe to show."""


def printable(text: str) -> str:
    """One line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
