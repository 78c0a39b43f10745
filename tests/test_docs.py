import re
import shlex
import subprocess
import sys

import pytest

from mink.paths import ROOT
from tests.cli.conftest import mink
from tests.scans import write_folder

__all__ = ["mink"]

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    result = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_training_guide_s_commands_run(mink, tmp_path):
    write_folder(tmp_path / "scans")
    train, evaluate = map(
        shlex.split, blocks(ROOT / "docs" / "training.md", "bash")[0].replace("\\\n", "").splitlines()
    )
    for command in ([*train, "trainer.max_steps=2"], evaluate):
        result = mink(*command[1:])
        assert (command[0], "mIoU" in result.out) == ("mink", True), result.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]+)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(errors="replace"), re.MULTILINE)
        assert not heading or heading in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
