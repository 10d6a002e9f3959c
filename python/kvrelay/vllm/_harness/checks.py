"""The harness's checks. `python -O` would remove an `assert`, so they are calls."""


class CheckFailed(Exception):
    """The connector has done something wrong, such as loading the wrong bytes."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)
