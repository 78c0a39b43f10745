"""What Hydra and OmegaConf raise for a mistake in a command, as one sentence with the remedy."""

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, errors

from mink.errors import install_hint, suggest

MISTAKES = (HydraException, errors.OmegaConfBaseException, yaml.YAMLError)
_SUBMITIT_LAUNCHERS = ("launcher/submitit_local", "launcher/submitit_slurm")


def explain(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, errors.OmegaConfBaseException) else error
    first_line = str(cause).strip().partition("\n")[0]
    if isinstance(cause, errors.ConfigAttributeError | errors.ConfigKeyError):
        parent = getattr(cause, "parent_node", None)
        known = [str(key) for key in parent if key != "hydra"] if isinstance(parent, DictConfig) else []
        return f"There is no setting '{cause.full_key}'. {suggest(str(cause.key), known)}"
    if isinstance(cause, errors.MissingMandatoryValue):
        return f"{cause.full_key} is not set. Add {cause.full_key}=VALUE; --help says what it means."
    if isinstance(cause, errors.OmegaConfBaseException):
        return f"The setting {cause.full_key} is not usable: {first_line}. --help shows the settings."
    if isinstance(cause, MissingConfigException) and str(cause.missing_cfg_file).endswith(_SUBMITIT_LAUNCHERS):
        return f"The submitit launcher is not installed. {install_hint('submitit')}"
    if isinstance(cause, MissingConfigException) and cause.options:
        group, _, name = str(cause.missing_cfg_file).rpartition("/")
        return f"There is no {group} '{name}'. {suggest(name, cause.options)}"
    if isinstance(cause, OverrideParseException):
        return f"Cannot read '{cause.override}' ({first_line}). Write key=value, and quote a value with odd characters."
    return " ".join(str(cause).split())
