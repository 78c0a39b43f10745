"""Composing a command's config with Hydra, checking it against the command's dataclass, and running the command.

A command is a module of this package with a function `run(settings)`, whose annotation names that dataclass. The module
is imported only once the config has been composed, so a mistyped key does not wait for torch.
"""

import gc
import logging
import os
import re
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, cast, get_type_hints

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from mink.cli.config_files import reading_config_files
from mink.cli.help import COMMANDS
from mink.cli.mistakes import MISTAKES, check_flags, check_keys, check_lists, explain
from mink.cli.overrides import KEYED_BY_CLASS, as_override, override, read_class_mapping
from mink.errors import InputError, Interrupted, MinkError, explaining_out_of_memory
from mink.messages import describe_error, in_terminal, report_errors
from mink.paths import CONFIGS
from mink.storage import write_text

# Hydra prints each error itself, with a traceback, unless this is 1. mink reads the user's own value.
_FULL_ERROR = "HYDRA_FULL_ERROR"
_JOB_LIST = ".jobs"
_sweep_folder: ContextVar[Path | None] = ContextVar("sweep_folder", default=None)

logger = logging.getLogger(__name__)


def launch(command: str, arguments: Sequence[str], **options: Any) -> None:
    """Run `command` as the command line does: once, or for each job of a multirun.

    Args:
        command: The name of both its module here and its file in `configs/`.
        arguments: Hydra's flags and overrides, as the user typed them.
        **options: Further arguments for its `run`.
    """
    full_error, sweep = os.environ.get(_FULL_ERROR), "--multirun" in arguments or "-m" in arguments

    def task(config: DictConfig) -> float | None:
        """A sweeper such as Optuna's takes the result as its objective."""
        try:
            with _full_error(full_error), in_terminal():
                result = _run(command, config, load=_import_for_good, **options)
                return getattr(getattr(result, "scores", result), "miou", None)
        except Interrupted:
            # An exit ends a sweep too, and leaves a launcher's job with no result, as one that may be requeued must be.
            with _full_error(full_error), report_errors():
                raise
        except Exception as error:
            if HydraConfig.get().mode == RunMode.MULTIRUN:
                # At the sweep's end Hydra raises only the first failure.
                with in_terminal():
                    logger.error("Job %s failed: %s", HydraConfig.get().job.num, describe_error(error))
                raise
            raise _PastHydra(error) from None

    check_flags(arguments)
    overrides = [as_override(argument, sweep=sweep) for argument in _with_requeueing(command, arguments)]
    # Hydra takes overrides only in one unbroken stretch, so flags that may stand among them go first.
    overrides.sort(key=lambda argument: not re.fullmatch(r"-m|--multirun|--resolve|--[\w-]+=.*", argument))
    original, sys.argv = sys.argv, [f"mink {command}", *overrides]
    try:
        with _comparing_at_end(), _composing(command, overrides, sweep=sweep), _explaining_submitit():
            _run_hydra(command, task)
    finally:
        sys.argv = original


def call(command: str, arguments: Sequence[str]) -> Any:
    """Run `command` once for a Python caller, and return its result.

    Unlike `launch`, it leaves `sys.argv`, the logging set-up and a caller's own Hydra session as they are.
    """
    overrides = []
    for argument in arguments:
        if not isinstance(argument, str):
            raise InputError(f"Got {argument!r}. Give each setting as a string of its own, such as 'seed=1'.")
        flag, _, folder = argument.partition("=")
        if flag == "--config-dir" and Path(folder).is_dir():
            overrides.append(f"hydra.searchpath=[{override('', f'file://{Path(folder).resolve()}')[1:]}]")
        elif flag.startswith("-"):
            raise InputError(f"mink.{command} takes key=value and --config-dir=EXISTING_FOLDER, not '{argument}'.")
        else:
            overrides.append(as_override(argument))
    with _composing(command, overrides, sweep=False), _composed_apart(command, overrides) as config, in_terminal():
        _number_taken_folder(config)
        return _run(command, config)


def plain(config: DictConfig) -> dict[str, Any]:
    """A composed config as plain values, with its interpolations resolved."""
    values = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    for key in KEYED_BY_CLASS:
        section, _, name = key.rpartition(".")
        owner = values.get(section) if section else values
        if isinstance(owner, dict) and name in owner:
            owner[name] = read_class_mapping(owner[name], key)
    return values


def _import_for_good(name: str) -> ModuleType:
    """Import a command's module, and keep the garbage collector from searching torch's objects again and again.

    They live as long as the process does, and those searches are a quarter of the time of a short command.
    """
    if "torch" in sys.modules or not gc.isenabled():
        return import_module(name)
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _run(command: str, config: DictConfig, load: Callable[[str], ModuleType] = import_module, **options: Any) -> Any:
    values = plain(config)
    check_keys(command, values)
    run = load(f"mink.cli.{command}").run
    schema = get_type_hints(run)["settings"]
    check_lists(schema, values)
    settings = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), _escaped(values)))
    remedy = COMMANDS[command].to_save_memory if command in COMMANDS else ""
    with explaining_out_of_memory(remedy or "Free some, or use a smaller input."):
        return run(settings, **options)


def _escaped(value: Any) -> Any:
    """The values are resolved, so a `${` that is left in one is text, which OmegaConf must not resolve again."""
    if isinstance(value, dict):
        return {key: _escaped(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return value.replace("${", "\\${") if isinstance(value, str) else value


@contextmanager
def _composing(command: str, overrides: Sequence[str], *, sweep: bool) -> Iterator[None]:
    OmegaConf.register_new_resolver("job_suffix", _job_suffix, replace=True)
    try:
        with reading_config_files():
            yield
    except MISTAKES as error:
        raise InputError(explain(error, command, overrides, sweep=sweep)) from None


def _job_suffix() -> str:
    """Keeps the default folders of a sweep's jobs apart."""
    job = HydraConfig.get().job if HydraConfig.initialized() else None
    return "" if job is None or OmegaConf.is_missing(job, "num") else f"_{job.num}"


@contextmanager
def _composed_apart(command: str, overrides: list[str]) -> Iterator[DictConfig]:
    """Compose a config, and make it Hydra's current one within the block. The caller may be a Hydra app itself."""
    session, current = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    try:
        GlobalHydra.instance().clear()
        with hydra.initialize_config_dir(str(CONFIGS), job_name="mink", version_base="1.3"):
            config = hydra.compose(command, overrides, return_hydra_config=True)
        HydraConfig.instance().set_config(config)
        with open_dict(config):
            del config["hydra"]
        yield config
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = session, current


def _number_taken_folder(config: DictConfig) -> None:
    """The default folder is named by the second, and a script can start two runs within one."""
    if "${now:" in str(cast(dict, OmegaConf.to_container(config)).get("output_dir")):
        names = (f"{config.output_dir}{f'_{number}' * (number > 1)}" for number in count(1))
        config.output_dir = next(name for name in names if not Path(name).expanduser().exists())


class _PastHydra(BaseException):
    """Carries an error out of a task. Hydra would add a line about the job."""


def _run_hydra(command: str, task: Callable[[DictConfig], object]) -> None:
    read_mode = Hydra.get_mode
    # Hydra composes the config twice, the first time only to read `hydra.mode`, which none of mink's own files sets.
    if not any(argument.lstrip("+").startswith(("hydra", "--config", "-c")) for argument in sys.argv[1:]):
        Hydra.get_mode = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        with _full_error("1"):
            hydra.main(config_path=str(CONFIGS), config_name=command, version_base="1.3")(task)()
        return
    except _PastHydra as carrier:
        (error,) = carrier.args
    finally:
        Hydra.get_mode = read_mode  # type: ignore[method-assign]
    # Outside the handler, so that the error keeps its own context.
    raise error


@contextmanager
def _full_error(value: str | None) -> Iterator[None]:
    earlier = os.environ.pop(_FULL_ERROR, None)
    os.environ.update({} if value is None else {_FULL_ERROR: value})
    try:
        yield
    finally:
        os.environ.pop(_FULL_ERROR, None)
        os.environ.update({} if earlier is None else {_FULL_ERROR: earlier})


def _with_requeueing(command: str, arguments: Sequence[str]) -> Iterator[str]:
    """Hydra's defaults list cannot make one group follow the choice of launcher."""
    for argument in arguments:
        if command == "train" and argument.startswith("hydra/launcher=submitit_"):
            yield argument.replace("hydra/launcher", "hydra/requeue")
        yield argument


@contextmanager
def _explaining_submitit() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error).__module__.startswith("submitit."):
            raise MinkError(f"A job ended without a result. Repeat the command to continue it. {error}") from None
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if frame.f_globals["__name__"].startswith("submitit.slurm") and not shutil.which("srun"):
            raise InputError("This machine has no SLURM. Use a login node, or hydra/launcher=submitit_local.") from None
        raise


class SweepRecorder(Callback):
    """Lists the folders of a multirun's jobs in the sweep's own folder, since a launcher may run them elsewhere."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        if config.hydra.job.config_name in ("train", "evaluate"):
            _sweep_folder.set(Path(config.hydra.sweep.dir).absolute())
            # The folder may have served an earlier sweep.
            shutil.rmtree(Path(config.hydra.sweep.dir, _JOB_LIST), ignore_errors=True)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN and config.hydra.job.config_name in ("train", "evaluate"):
            with suppress(OmegaConfBaseException):
                folder = Path(str(cast(DictConfig, job_return.cfg).output_dir)).expanduser().absolute()
                write_text(Path(config.hydra.sweep.dir, _JOB_LIST, str(config.hydra.job.num)), str(folder))


@contextmanager
def _comparing_at_end() -> Iterator[None]:
    """Compare the runs of a multirun, also if some of them failed."""
    token = _sweep_folder.set(None)
    try:
        yield
    except Exception:
        with suppress(MinkError):
            _compare_jobs()
        raise
    else:
        _compare_jobs()
    finally:
        _sweep_folder.reset(token)


def _compare_jobs() -> None:
    if (sweep := _sweep_folder.get()) is not None:
        jobs = sorted(sweep.glob(f"{_JOB_LIST}/[0-9]*"), key=lambda path: int(path.name))
        folders = [Path(job.read_text("utf-8", "surrogateescape")) for job in jobs]
        if len(runs := [folder for folder in dict.fromkeys(folders) if folder.is_dir()]) > 1:
            import_module("mink.reporting.comparison_runs").compare_runs(runs, sweep)
