"""The files, examples and commands in the manual's pages."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from mink.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"(?:`([\w/]+\.\w+)`:\n\n)?^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

# What a user of MinkowskiEngine would bring: it learns which voxels have a neighbour above them.
OLD_SCRIPT = """
import argparse

import MinkowskiEngine as ME
import torch


class Net(ME.MinkowskiNetwork):
    def __init__(self, D):
        super().__init__(D)
        self.conv = ME.MinkowskiConvolution(1, 8, kernel_size=3, dimension=D)
        self.norm = ME.MinkowskiBatchNorm(8)
        self.down = ME.MinkowskiConvolution(8, 8, kernel_size=2, stride=2, dimension=D)
        self.up = ME.MinkowskiConvolutionTranspose(8, 8, kernel_size=2, stride=2, dimension=D)
        self.head = ME.MinkowskiLinear(16, 2)

    def forward(self, x):
        x = ME.MinkowskiFunctional.relu(self.norm(self.conv(x)))
        return self.head(ME.cat(x, self.up(self.down(x))))


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=60)
torch.manual_seed(0)
full = torch.rand(8, 8, 8) < 0.5
above = torch.nn.functional.pad(full[:, :, 1:], (0, 1))
coordinates, features, labels = ME.utils.sparse_collate(
    [full.nonzero().int()], [torch.ones(int(full.sum()), 1)], [above[full].long()]
)
net = Net(3)
optimizer = torch.optim.Adam(net.parameters(), 0.03)
for _ in range(parser.parse_args().epochs):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(net(ME.SparseTensor(features, coordinates)).F, labels)
    loss.backward()
    optimizer.step()
print(loss.item())
"""


class Block(NamedTuple):
    """`file` is the name that the sentence before it ends with, if there is one."""

    file: str
    language: str
    text: str


def blocks(text):
    return [Block(*found) for found in _BLOCK.findall(text)]


def section(page, heading):
    return page.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]


def write_files(text):
    for block in blocks(text):
        if block.file and block.language != "bash":
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.text)


def example(text):
    """A page's Python blocks as one program, without those that are files for its commands."""
    return "\n".join(block.text for block in blocks(text) if block.language == "python" and not block.file)


def shell_lines(text):
    scripts = [block.text.replace("\\\n", "") for block in blocks(text) if block.language in ("bash", "")]
    return [line for script in scripts for line in script.splitlines() if shlex.split(line, comments=True)]


def commands(text):
    return [shlex.split(line, comments=True) for line in shell_lines(text)]


def commands_in_prose(text):
    return [shlex.split(found) for found in re.findall(r"`(mink \w+ [^`]*=[^`]*)`", _BLOCK.sub("", text))]
