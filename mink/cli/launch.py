"""Composing a command's config with Hydra, checking it against a dataclass, and running the command."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import TypeVar, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from mink.cli.messages import in_terminal, report_errors
from mink.cli.mistakes import MISTAKES, check_flags, explain
from mink.cli.quoting import quote_path
from mink.errors import InputError, Interrupted, MinkError
from mink.models.zoo import ZOO
from mink.paths import CONFIGS

Settings = TypeVar("Settings")

logger = logging.getLogger(__name__)


def launch(name: str, arguments: list[str], schema: type[Settings], run: Callable[[Settings], None]) -> None:
    """Call `run` with `configs/<name>.yaml` and the overrides in `arguments`: once, or for each job of a sweep."""

    def task(config: DictConfig) -> None:
        try:
            with in_terminal():
                run(cast(Settings, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), _plain(config)))))
        except Interrupted:
            # An exit ends a sweep too, and leaves a launcher's job with no result, as one that may be requeued must be.
            with report_errors():
                raise
        except Exception as error:
            if sweep:
                # At the sweep's end Hydra raises only the first failure.
                with in_terminal():
                    logger.error("Job %s failed: %s", HydraConfig.get().job.num, error)
                raise
            raise _PastHydra(error) from None

    check_flags(arguments)
    _set_up_hydra()
    sweep = "--multirun" in arguments or "-m" in arguments
    original, sys.argv = sys.argv, [f"mink {name}", *(quote_path(argument, sweep=sweep) for argument in arguments)]
    try:
        _run_hydra(name, task)
    except MISTAKES as error:
        raise InputError(explain(error)) from None
    except RuntimeError as error:
        if type(error).__module__.startswith("submitit."):
            raise MinkError(f"A job ended without a result. Repeat the command to continue it. {error}") from None
        if '"srun"' in str(error):
            raise InputError("This machine has no SLURM. Use a login node, or hydra/launcher=submitit_local.") from None
        raise
    finally:
        sys.argv = original


@cache
def _set_up_hydra() -> None:
    OmegaConf.register_new_resolver("job_suffix", _job_suffix, replace=True)
    # Every published network is an option of the `model` group, with no file of its own.
    for name, spec in ZOO.items():
        ConfigStore.instance().store(name, spec, group="model")
    # Hydra copies this singleton, with the whole zoo in it, for each look-up, which takes seconds. What it loads from
    # the store it copies again.
    ConfigStore.__deepcopy__ = lambda store, _: store  # type: ignore[attr-defined]
    # Otherwise Hydra prints every error itself, with a traceback.
    os.environ["HYDRA_FULL_ERROR"] = "1"


class _PastHydra(BaseException):
    """Carries an error out of a task. Hydra would add a line about the job, and go on to a sweep's next one."""


def _run_hydra(name: str, task: Callable[[DictConfig], None]) -> None:
    try:
        hydra.main(config_path=str(CONFIGS), config_name=name, version_base="1.3")(task)()
    except _PastHydra as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__


def _plain(config: DictConfig) -> object:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _job_suffix() -> str:
    """Keeps the default folders of a sweep's jobs apart."""
    job = HydraConfig.get().job if HydraConfig.initialized() else None
    return "" if job is None or OmegaConf.is_missing(job, "num") else f"_{job.num}"
