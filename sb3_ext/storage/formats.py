"""The check that every saved file's reader makes."""


def check_format(what: object, saved: int, newest: int) -> None:
    """Refuse a file from a later release."""
    if saved > newest:
        raise ValueError(
            f"{what} has format {saved}, and this release reads up to {newest}; upgrade gym-hardexplore"
        )
