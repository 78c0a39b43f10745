"""What can be wrong with a file, and the message that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mink.errors import InputError

DAMAGED = "it is cut short or damaged"


class UnreadableError(Exception):
    """What is wrong with a file's content. `reading` adds the file's name."""

    def __init__(self, cause: str, *, remedy: str = "Copy or export the file again") -> None:
        super().__init__(f"{cause}. {remedy}.")


@contextmanager
def reading(path: str | Path) -> Iterator[None]:
    """Within this block, a fault in `path` or in getting at it is an `InputError` that names it."""
    try:
        yield
    except UnreadableError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path and its permissions.") from None
