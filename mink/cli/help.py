"""`--help`, from the text of the config files. Hydra's own drops their comments, and would wait for torch to load."""

import textwrap
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from mink.paths import CONFIGS, MANUAL


class Command(NamedTuple):
    """What `--help` says of a command, and what it advises when memory runs out. `page` is in `docs/`."""

    purpose: str
    page: str
    examples: tuple[str, ...]
    note: str = ""
    to_save_memory: str = ""


COMMANDS = {
    "train": Command(
        "train a network, then score it",
        "training",
        ("experiment=demo", "experiment=aerial data.root=DIR output_dir=runs/aerial trainer.max_steps=2000"),
        to_save_memory=(
            "Lower data.batch_size (trainer.accumulate makes up for it), data.crop_voxels, data.max_voxels or "
            "data.workers, or set trainer.recompute=true. If it ran out in validation, lower "
            "trainer.validation_memory_gb."
        ),
    ),
    "evaluate": Command(
        "score a model file",
        "configuration",
        ("checkpoint=run/model.safetensors data.root=DIR",),
        to_save_memory="Lower memory_gb, so that scenes are cut into smaller tiles.",
    ),
    "predict": Command(
        "label a file, or a folder of them",
        "predict",
        ("checkpoint=airborne input=tiles output=classified", "checkpoint=run input=tile.laz output=labelled.laz"),
        to_save_memory="Lower memory_gb, for smaller tiles. Only LAS and LAZ files are read a part at a time.",
    ),
    "calibrate": Command(
        "copy a model, with the scales that precision=int8 needs",
        "predict",
        ("checkpoint=run input=scans/train output=calibrated.safetensors",),
        to_save_memory="Lower memory_gb, for smaller tiles.",
    ),
    "score": Command(
        "score classified files against their reference, with no model",
        "score",
        (
            "prediction=labelled reference=tiles mean_over=[ground,vegetation,building]",
            "prediction=filtered.laz reference=tile.laz classes=ground json=scores.json",
        ),
        to_save_memory="Convert the scans to LAS or LAZ, which are read a part at a time.",
    ),
    "prepare": Command(
        "check a download and build its cache",
        "data",
        ("data=scannet data.root=DIR",),
        to_save_memory="Lower data.workers, the number of scenes that are read at a time.",
    ),
    "compare": Command(
        "compare runs in one table and plot",
        "compare",
        ("runs/a runs/b", "runs output_dir=report metrics=miou,iou"),
        "Each argument is a run's folder, or a folder of them. Settings:\n"
        "  output_dir=DIR  for comparison.md, .csv, .tex and .png; runs/compare_DATE by default, and null for none\n"
        "  metrics=A,B     keys of metrics.json, such as iou.roof, or iou for every class; default miou,macc,accuracy",
    ),
    "reproduce": Command(
        "run every row of one of the paper's tables",
        "reproduce",
        ("table=2 scale=smoke", "table=2 data.root=DIR output_dir=runs/table2"),
        "Overrides of data, model, crf, optim, loss, trainer, logger, timing and hydra/launcher go to every row.",
    ),
    "benchmark": Command(
        "time the engine beside its peers and this machine's peak FLOP/s",
        "performance",
        ("input=sequences/08/velodyne/000000.bin voxel_size=0.05",),
        to_save_memory="Raise voxel_size, or choose fewer peers and variants.",
    ),
    "view": Command(
        "show a file, a sample or a prediction",
        "view",
        (
            "input=tile.laz checkpoint=run/model.safetensors output=tile.png",
            "input=tile.laz section=[770500,6277520,770600,6277540] output=section.png",
            "experiment=demo augment=true",
        ),
        to_save_memory="Show a part with region=[x1,y1,x2,y2], or lower context. Only LAS and LAZ are read in parts.",
    ),
    "doctor": Command("show what this machine can run", "configuration", ("",)),
}

# Their keys are those of every option in their group.
_SHARED_FILES = ("common", "default")


def overview() -> str:
    """The text of `mink --help`."""
    commands = "\n".join(f"  {name:<10} {command.purpose}" for name, command in COMMANDS.items())
    return f"usage: mink COMMAND [key=value ...]\n\n{commands}\n\n`mink COMMAND --help` lists a command's settings."


def command_help(name: str) -> str:
    """The text of `mink NAME --help`."""
    command = COMMANDS[name]
    examples = "\n".join(f"  mink {name} {example}".rstrip() for example in command.examples)
    blocks = [f"mink {name}: {command.purpose}.\nThe details are in {MANUAL / command.page}.md", examples, command.note]
    if (CONFIGS / f"{name}.yaml").exists():
        groups = "".join(_group_lines(name))
        blocks += [
            groups and f"Groups, as group=option:\n{groups}",
            f"Settings, as key=value or section.key=value:\n{textwrap.indent(''.join(_settings_text(name)), '  ')}",
            "Options and experiments change these. Add --cfg=job to a command to print all that it would run with.",
        ]
    return "\n\n".join(block.rstrip() for block in blocks if block)


def default_settings(command: str) -> dict[str, Any]:
    """The settings that `command` has whichever options are chosen, with their defaults."""
    return _load("".join(_settings_text(command)))


def groups_of(command: str) -> dict[str, str | None]:
    """The config groups of `command`, each with its default option."""
    entries = _defaults_list(command)
    own = {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}
    for name in (entry for entry in entries if isinstance(entry, str)):
        own |= groups_of(name)
    return {group: option for group, option in own.items() if "hydra/" not in group}


def _load(text: str) -> Any:
    # Here, so that `mink.train` can be looked up with only torch and NumPy loaded.
    import yaml

    return yaml.safe_load(text) or {}


def _text(config: str) -> str:
    return (CONFIGS / f"{config}.yaml").read_text("utf-8")


@cache
def _defaults_list(config: str) -> list[str | dict[str, str | None]]:
    return [entry for entry in _load(_text(config)).get("defaults", ()) if entry != "_self_"]


def _group_lines(command: str) -> Iterator[str]:
    """A comment on a group takes the place of its options."""
    for group, default in groups_of(command).items():
        options = sorted(path.stem for path in (CONFIGS / group).glob("*.yaml") if path.stem not in _SHARED_FILES)
        line = next((line for line in _text(command).splitlines() if line.startswith(f"  - {group}:")), "")
        if options:
            choice = f"{group}={'null' if default is None else default}"
            yield f"  {choice:<22} {line.partition('  # ')[2] or ', '.join(options)}\n"


def _settings_text(config: str) -> Iterator[str]:
    """The lines of a file that set keys, with their comments, and those of the files that it always includes."""
    is_shown = False
    for line in _text(config).splitlines(keepends=True):
        if not line.startswith(" "):
            is_shown = not line.startswith(("defaults:", "hydra:", "#", "\n"))
        yield line * is_shown
    for entry in _defaults_list(config):
        if isinstance(entry, str):
            yield from _settings_text(entry)
        elif None not in entry.values():
            (group,) = entry
            for shared in (f"{group}/{stem}" for stem in _SHARED_FILES if (CONFIGS / group / f"{stem}.yaml").exists()):
                yield f"{group}:\n{textwrap.indent(''.join(_settings_text(shared)), '  ')}"
