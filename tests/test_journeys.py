"""The README's three journeys, typed into a shell as they are written, in a folder outside the checkout."""

import os
import re
import shutil
import sys
from pathlib import Path

import laspy
import numpy as np
import pytest

from mink.paths import ROOT
from tests import manual
from tests.runs import read_json, run

README = ROOT / "README.md"
JOURNEYS = STUDENT, ENGINEER, RESEARCHER = (
    "Reproduce a table",
    "Label your own LAS files",
    "Port a MinkowskiEngine script",
)


@pytest.fixture
def walk(tmp_path, monkeypatch):
    """Runs a section's commands, and gives what each printed."""
    monkeypatch.chdir(tmp_path)

    def follow(heading):
        text, printed = manual.section(README, heading), []
        manual.write_files(text)
        for line in manual.shell_lines(text):
            result = run("bash", "-c", line, PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
            assert result.returncode == 0, result.stderr
            assert "Traceback" not in result.stderr
            printed.append(result.stdout)
        return printed

    return follow


def test_the_readme_s_commands_are_make_and_the_journeys():
    walked = [command for heading in JOURNEYS for command in manual.commands(manual.section(README, heading))]
    assert [command for command in manual.commands(README.read_text()) if command[0] != "make"] == walked


@pytest.mark.slow
def test_a_student_reproduces_a_table(walk):
    _, plan = walk(STUDENT)
    table = Path("runs/smoke/table.md").read_text()
    assert "(simulated)" in table
    for row, published in {"minknet20": "62.60", "minknet32": "65.35"}.items():
        ours = read_json(f"runs/smoke/{row}/seed_0/metrics.json")["miou"]
        assert re.search(rf"{published}.*{ours:.2f}", table)
        assert f"mink train experiment=s3dis model={row}" in plan
    assert not Path("runs/table4").exists()


@pytest.mark.slow
def test_an_engineer_labels_tiles(walk, shared):
    for source, target in {"train": "scans/train", "val": "scans/val"}.items():
        shutil.copytree(shared / "data/aerial" / source, target)
    Path("tiles").mkdir()
    truth = {}
    for path in Path("scans/val").iterdir():
        tile = laspy.read(path)
        truth[path.name] = np.array(tile.classification)
        tile.classification[:] = 0
        tile.write(Path("tiles", path.name))

    checked, _, _ = walk(ENGINEER)
    codes = np.concatenate(list(truth.values()))
    assert re.search(rf"^ *6 +[\d,]+ +{np.sum(codes == 6):,}$", checked, re.MULTILINE)
    found = np.concatenate([laspy.read(Path("labelled", name)).classification for name in truth])
    expected, named = np.where(np.isin(codes, [4, 5]), 3, codes), np.isin(codes, [2, 3, 4, 5, 6])
    assert set(found) == {2, 3, 6}
    accuracy = 100 * np.mean((found == expected)[named])
    assert accuracy == pytest.approx(read_json("runs/mine/metrics.json")["accuracy"], abs=0.01)
    assert accuracy > 80


@pytest.mark.slow
def test_a_researcher_ports_a_script_and_adds_a_layer(walk):
    Path("old_script.py").write_text(manual.OLD_SCRIPT)
    loss, output = walk(RESEARCHER)
    assert float(loss) < 0.05
    assert output.startswith("SparseTensor(")

    Path("use.py").write_text(
        "import MinkowskiEngine as ME, torch\n"
        "from sharpen import Sharpen\n"
        "rows = torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1], [0, 5, 5, 5]], dtype=torch.int32)\n"
        "layer = Sharpen(1)\n"
        "y = layer(ME.SparseTensor(torch.tensor([[1.0], [3.0], [7.0]]), rows)).F\n"
        "y[1].backward()\n"
        "print(y.flatten().tolist(), layer.gain.grad.tolist())\n"
    )
    assert run(sys.executable, "-m", "mink.compat", "use.py").stdout == "[0.0, 4.0, 7.0] [1.0]\n"
