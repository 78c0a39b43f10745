"""Handling signals for the length of a block."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def handling(handler: Callable[[int, Any], object], *numbers: int) -> Iterator[dict[int, Any]]:
    """Send the signals `numbers` to `handler`. Gives their earlier handlers, which are put back at the end."""
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield earlier
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)
