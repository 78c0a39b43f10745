"""Which of a run's settings count, and how two nested sets of them differ, in words."""

from collections.abc import Collection, Mapping
from typing import Any

from mink.storage import ADDED_KEYS

# They change no result, so a run that is resumed or repeated may have other values.
INCIDENTAL = (
    "output_dir", "resume", "plugins", "logger", "predictions", "data.workers", "data.cache_dir",
    "trainer.log_every", "trainer.checkpoint_every", "trainer.validate_every", "trainer.profile", "trainer.recompute",
)  # fmt: skip


def without(settings: Mapping[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """`settings` less the dotted `keys`, and all that lies under them."""
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, Mapping) else value
        for key, value in settings.items()
        if f"{prefix}{key}" not in keys
    }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A phrase for each dotted key with another value. An earlier release may have stored `before`."""
    old, new = flat(before), flat(now)
    old |= {key: value for key, value in ADDED_KEYS.items() if key in new and key not in old}
    return [f"{key} was {old.get(key)} and is {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]


def flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted key."""
    values: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        values |= flat(value, f"{name}.") if isinstance(value, Mapping) and value else {name: value}
    return values
