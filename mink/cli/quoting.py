"""Paths as overrides. Hydra's grammar refuses brackets, commas and accented letters, which folders' names have."""

import re

from hydra.core.override_parser.types import Quote, QuotedString

_DATA_KEYS = ("data.root", "data.cache_dir", "data.camera_root", "data.split_lists")
_LIST_KEYS = ("checkpoint", "input")
_PATH_KEYS = (*_DATA_KEYS, *_LIST_KEYS, "finetune.checkpoint", "output", "output_dir")


def quote_path(argument: str, *, sweep: bool = False) -> str:
    """A user's `argument`, with its value quoted if that is a path and not meant as Hydra's grammar."""
    key, _, value = argument.partition("=")
    is_list = key in _LIST_KEYS and value.startswith("[") and value.endswith("]")
    is_grammar = is_list or value.startswith(("'", '"')) or value in ("", "null") or (sweep and "," in value)
    return override(key, value) if key.lstrip("+") in _PATH_KEYS and not is_grammar else argument


def override(key: str, value: object) -> str:
    """`key=value`, quoted unless it is a split or a plain path."""
    text = str(value)
    is_plain = re.fullmatch(r"/[A-Za-z0-9_./-]*|train|val|test", text)
    return f"{key}={text if is_plain else QuotedString(text, Quote.single).with_quotes()}"
