"""Mistakes in a command, and what Hydra and OmegaConf raise for them, as one message with the remedy."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf, errors

from mink.errors import InputError, install_hint, suggest

MISTAKES = (HydraException, errors.OmegaConfBaseException, yaml.YAMLError)
_SUBMITIT_LAUNCHERS = ("launcher/submitit_local", "launcher/submitit_slurm")
_HYDRA_FLAGS = re.compile(
    r"--(cfg|config-(dir|name|path)|hydra-help|info|multirun|package|resolve|run|shell-completion|version)"
)


def check_flags(arguments: Sequence[str]) -> None:
    """Hydra would answer a setting that is written as a flag with its own usage, or take it for an abbreviation."""
    for flag, _, value in (argument.partition("=") for argument in arguments):
        if flag.startswith("--") and not _HYDRA_FLAGS.fullmatch(flag):
            setting = f"{flag[2:].replace('-', '_')}={value or 'VALUE'}"
            raise InputError(f"There is no flag {flag}. Settings have no dashes, as in {setting}; --help lists them.")


def check_classes(classes: object) -> None:
    """Refuse the two ways of typing `data.classes` that do not mean what they seem to."""
    example = "'data.classes={ground: 2, vegetation: [3, 4, 5]}'"
    if isinstance(classes, str):
        raise InputError(f"data.classes is '{classes}'. Keep the shell from its braces with quotes: {example}.")
    if isinstance(classes, list) and any(type(name) is int and name != code for code, name in enumerate(classes)):
        raise InputError(
            f"data.classes is {classes}, but a list holds the names of the codes 0, 1, 2 and so on. "
            f"Give each class its codes, as in {example}."
        )


def explain(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, errors.OmegaConfBaseException) else error
    first_line = str(cause).strip().partition("\n")[0]
    if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
        return f"There is no setting '{cause.full_key}'. {_instead_of(str(cause.key), cause.parent_node)}"
    if isinstance(cause, errors.MissingMandatoryValue):
        return f"{cause.full_key} is not set. Add {cause.full_key}=VALUE; --help says what it means."
    if isinstance(cause, errors.OmegaConfBaseException):
        if "is not a ListConfig" in first_line:
            return f"The setting {cause.full_key} takes a list, even of one. Write '{cause.full_key}=[VALUE]'."
        return f"The setting {cause.full_key} is not usable: {first_line.rstrip('.')}. --help shows the settings."
    if isinstance(cause, MissingConfigException) and str(cause.missing_cfg_file).endswith(_SUBMITIT_LAUNCHERS):
        return f"The submitit launcher is not installed. {install_hint('submitit')}"
    if isinstance(cause, MissingConfigException) and cause.options:
        group, _, name = str(cause.missing_cfg_file).rpartition("/")
        return f"There is no {group} '{name}'. {suggest(name, cause.options)}"
    if isinstance(cause, OverrideParseException):
        return f"Cannot read '{cause.override}'. {_how_to_write(cause.override)}"
    if found := re.search(r"Could not override '(.+?)'\. No match in the defaults list", str(cause)):
        return f"This command has no setting '{found[1]}'. --help shows those that it has."
    if found := re.match(r"Ambiguous value for argument '(.+?)=(.+)'", first_line):
        key, values = found.groups()
        return f"{key}={values} has several values. Write '{key}=[{values}]' for a list, or add --multirun to sweep."
    return " ".join(str(cause).split())


def _instead_of(key: str, section: object) -> str:
    known: Any = OmegaConf.to_container(section) if isinstance(section, DictConfig) else {}
    known.pop("hydra", None)
    if key == "root" and "train_scenes" in known:
        return f"{known['name']} reads no files. Add data=folder for your own, or choose an experiment."
    if deeper := [path for path in _paths(known) if path.endswith(f".{key}")]:
        return f"Did you mean '{deeper[0]}'?"
    return suggest(key, map(str, known))


def _paths(section: dict[str, Any]) -> Iterator[str]:
    for key, value in section.items():
        yield str(key)
        if isinstance(value, dict):
            yield from (f"{key}.{path}" for path in _paths(value))


def _how_to_write(override: str) -> str:
    if "=" not in override.strip("="):
        return "Write each setting as key=value, with no spaces. --help lists the keys."
    if override.count("{") + override.count("[") > override.count("}") + override.count("]"):
        return "The shell cuts a setting at a space, so put the whole of it in quotes: 'key={a: 1, b: [2, 3]}'."
    if re.search(r"""[{,]\s*["'][^"']*["']\s*:""", override):
        return "Within braces, write the names without quotes: 'key={a: 1, b: [2, 3]}'."
    return "Write key=value, and a value with odd characters in two pairs of quotes: 'key=\"a (b)\"'."
