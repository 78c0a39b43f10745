"""Whether a folder's run goes on, and from where."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mink.errors import InputError
from mink.reporting.differences import differences
from mink.reporting.run_folder import RESULT_FORMAT_VERSION, RunFolder
from mink.storage import read_record
from mink.training.checkpoints import read_checkpoint


@dataclass(frozen=True)
class Start:
    """`step` steps are done. A finished run whose checkpoint was deleted has `only_model`, and is not trained anew."""

    step: int = 0
    only_model: bool = False


def continues(folder: RunFolder, resume: bool | str) -> bool:
    """Whether there is a run to go on with. A folder that does not fit `resume` is refused."""
    if resume and folder.holds_training:
        return True
    if resume is True:
        raise InputError(
            f"There is no {folder.checkpoint}, nor a run that stopped before writing it. "
            "Set output_dir to the run's folder, or use resume=auto to start one."
        )
    folder.check_unused()
    return False


@contextmanager
def claimed(folder: RunFolder, config: dict[str, Any], identity: dict[str, Any]) -> Iterator[Start]:
    """Make the folder, or check that its run has this `identity`, and keep other processes out of it."""
    if not continues(folder, config["resume"]):
        folder.create(config)
        folder.write_result(folder.identity.name, {"settings": identity})
    with folder.locked():
        if folder.checkpoint.exists():
            step, before = read_checkpoint(folder.checkpoint)
            start = Start(step)
        else:
            (before,) = read_record(folder.identity, RESULT_FORMAT_VERSION, "settings")
            start = Start(config["trainer"]["max_steps"], only_model=True) if folder.model.exists() else Start()
        _check_same(folder, before, identity)
        if not folder.config.exists():
            folder.write_config(config)
        yield start


def _check_same(folder: RunFolder, stored: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    # Through JSON both have the same types, whichever file they came from.
    if changes := "; ".join(differences(*(json.loads(json.dumps(settings)) for settings in (stored, identity)))):
        raise InputError(
            f"Cannot resume {folder.path} with other settings: {changes}. "
            "Repeat the run's own overrides, or choose another output_dir."
        )
