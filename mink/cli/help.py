"""`--help`, from the text of the config files. Hydra's own drops their comments, and would wait for torch to load."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mink.paths import CONFIGS


class Command(NamedTuple):
    purpose: str
    page: str
    examples: tuple[str, ...]
    note: str = ""


COMMANDS = {
    "train": Command(
        "train a network, then score it",
        "training",
        ("experiment=demo", "experiment=aerial data.root=DIR output_dir=runs/aerial trainer.max_steps=2000"),
    ),
    "evaluate": Command("score a model file", "configuration", ("checkpoint=run/model.safetensors data.root=DIR",)),
    "predict": Command(
        "label a file, or a folder of them",
        "predict",
        ("checkpoint=run/model.safetensors input=tiles output=labelled",),
    ),
    "prepare": Command("check a download and build its cache", "datasets", ("data=scannet data.root=DIR",)),
    "reproduce": Command(
        "run every row of one of the paper's tables",
        "reproduce",
        ("table=2 scale=smoke", "table=2 data.root=DIR output_dir=runs/table2"),
        "Overrides of data, model, crf, optim, loss, trainer, logger, timing and hydra/launcher go to every row.",
    ),
    "benchmark": Command(
        "time the engine beside its peers and this machine's limit",
        "performance",
        ("input=sequences/08/velodyne/000000.bin voxel_size=0.05",),
    ),
    "view": Command(
        "show a file, a sample or a prediction",
        "view",
        ("input=tile.laz checkpoint=run/model.safetensors output=tile.png", "experiment=demo augment=true"),
    ),
    "doctor": Command("show what this machine can run", "configuration", ("",)),
}

# A line of a defaults list that names another file, or a group with its default option and perhaps a comment.
_ENTRY = re.compile(r"^  - (?P<name>[a-z]\w*)(?:: (?P<default>\w+))?(?:  # (?P<comment>.*))?$", re.MULTILINE)
_HYDRA_BLOCKS = re.compile(r"^(defaults|hydra):\n(  .*\n)*|^(#.*)?\n", re.MULTILINE)
# Their keys are those of every option in their group.
_SHARED_FILES = ("common", "default")


def overview() -> str:
    commands = "\n".join(f"  {name:<10} {command.purpose}" for name, command in COMMANDS.items())
    return f"usage: mink COMMAND [key=value ...]\n\n{commands}\n\n`mink COMMAND --help` lists a command's settings."


def command_help(name: str) -> str:
    command, config = COMMANDS[name], CONFIGS / f"{name}.yaml"
    examples = "\n".join(f"  mink {name} {example}".rstrip() for example in command.examples)
    blocks = [f"mink {name}: {command.purpose}. docs/{command.page}.md has the details.", examples, command.note]
    if config.exists():
        groups = "".join(_groups(config))
        blocks += [
            groups and f"Groups, as group=option:\n{groups}",
            f"Settings, as key=value or section.key=value:\n{textwrap.indent(''.join(_settings(config)), '  ')}",
            "Options and experiments change these. Add --cfg=job to a command to print all that it would run with.",
        ]
    return "\n\n".join(block.rstrip() for block in blocks if block)


def _groups(config: Path) -> Iterator[str]:
    """A comment on a group takes the place of its options."""
    for name, default, comment in _ENTRY.findall(config.read_text("utf-8")):
        options = sorted(path.stem for path in (CONFIGS / name).glob("*.yaml") if path.stem not in _SHARED_FILES)
        if default and options:
            yield f"  {f'{name}={default}':<22} {comment or ', '.join(options)}\n"


def _settings(config: Path) -> Iterator[str]:
    text = config.read_text("utf-8")
    yield _HYDRA_BLOCKS.sub("", text)
    for name, default, _ in _ENTRY.findall(text):
        if not default:
            yield from _settings(CONFIGS / f"{name}.yaml")
        for path in (CONFIGS / name / f"{stem}.yaml" for stem in _SHARED_FILES):
            if path.exists() and default != "null":
                yield f"{name}:\n{textwrap.indent(''.join(_settings(path)), '  ')}"
