"""What all stored formats share: they appear whole or not at all, and they carry a version."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from mink.errors import InputError

# Each config key that is newer than the first release, with its default, which does what mink did without it. A stored
# run or cache that lacks the key counts as having this value. The configs cannot tell that: a user may delete a key.
ADDED_KEYS: dict[str, Any] = {}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is written in full. Its folder is made if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder from which things can be renamed into `path`, which need not exist yet."""
    nearest = next(parent for parent in path.resolve().parents if parent.is_dir())
    with TemporaryDirectory(".partial", f".{path.name}.", nearest) as folder:
        yield Path(folder)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_record(path: Path, version: int, record: Mapping[str, Any]) -> None:
    """As JSON, led by its format's `version`."""
    write_text(path, json.dumps({"format_version": version, **record}, indent=2, allow_nan=False) + "\n")


def read_record(path: Path, version: int, *keys: str) -> list[Any]:
    """The values of `keys` in a run's file from `write_record`."""
    try:
        record = json.loads(path.read_bytes())
        check_version(path, record["format_version"], version)
        return [record[key] for key in keys]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Start again in another output_dir.") from None


def check_version(path: Path, found: object, supported: int) -> None:
    """Call this before any other part of the file is read, since another version may have other parts."""
    if found != supported:
        raise InputError(
            f"{path} has format version {found}, and this mink reads version {supported}. "
            "Upgrade mink if a newer one wrote it."
        )
