"""The errors that a user can act on. The command line prints these as one message, with no traceback."""

import difflib
import math
import numbers
import shlex
import sys
from collections.abc import Iterable, Mapping
from typing import TypeVar

__all__ = ["BackendError", "InputError", "MinkError", "MinkWarning"]

Option = TypeVar("Option")


class MinkError(Exception):
    """Base of every error whose message names a value or file and the remedy."""

    exit_status = 1


class InputError(MinkError, ValueError):
    """An argument, setting or file is not usable."""


class BackendError(MinkError, RuntimeError):
    """A backend cannot run on this machine or device."""


class TrainingError(MinkError, RuntimeError):
    """A training run cannot go on."""


class Interrupted(MinkError):
    """A signal stopped a run that can be resumed."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal


class MinkWarning(UserWarning):
    """Work goes on, but not quite as asked."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """The sentence that ends a message about an unknown `name`: the nearest choice, if any, and all of them."""
    known = list(choices)
    nearest = difflib.get_close_matches(name, known, n=1) or difflib.get_close_matches(name.lower(), known, n=1)
    guess = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{guess}The choices are: {', '.join(known) or 'none'}."


def install_hint(extra: str) -> str:
    """The sentence that ends a message about a missing `extra`. Its command works from any folder and shell."""
    return f"Run: {shlex.quote(sys.executable)} -m pip install 'mink-sparse[{extra}]'"


def choose(options: Mapping[str, Option], name: str, setting: str) -> Option:
    """The option called `name`, or an error about `setting` that lists them."""
    if not isinstance(name, str) or name not in options:
        raise InputError(f"{setting} is {name!r}. {suggest(str(name), options)}")
    return options[name]


def check_number(
    setting: str, value: object, *, minimum: float, maximum: float = math.inf, whole: bool = False
) -> None:
    """Refuse a setting that is not a finite number within the bounds, which are inclusive."""
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not _within(float(value), minimum, maximum):
        bounds = f"of at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:.10g}"
        raise InputError(f"{setting} is {value!r}. Give a {'whole ' if whole else ''}number {bounds}.")


def _within(value: float, minimum: float, maximum: float) -> bool:
    return math.isfinite(value) and minimum <= value <= maximum
