"""Measure how much slower a training step is beside other busy processes.

    python scripts/measure_contention.py [--busy 6] [--steps 30]

It trains `experiment=demo` alone, beside that many processes that only spin, and there again with OpenMP's own default
for how long a waiting thread spins.
"""

import argparse
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from measure_loader import step_times

from mink.threads import available_cores

OPENMP_DEFAULT = {"GOMP_SPINCOUNT": "300000"}


def step_seconds(steps: int, environment: dict[str, str]) -> float:
    with TemporaryDirectory() as folder:
        settings = [f"trainer.max_steps={steps}", f"trainer.log_every={max(1, steps // 3)}", "data.workers=0"]
        data = ["data.train_scenes=2", "data.val_scenes=1", f"data.cache_dir={folder}/cache"]
        command = [sys.executable, "-m", "mink", "train", "experiment=demo", f"output_dir={folder}/run"]
        subprocess.run([*command, *settings, *data], env=os.environ | environment, check=True, stdout=subprocess.PIPE)
        return step_times(Path(folder, "run"))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--busy", type=int, default=6)
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    alone, cores = step_seconds(arguments.steps, {}), available_cores()
    print(
        f"Alone, a step takes {1000 * alone:.0f} ms. A fair share would take {1 + arguments.busy / cores:g} times that."
    )
    with ExitStack() as stack:
        for _ in range(arguments.busy):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        for name, environment in {"mink's spin": {}, "OpenMP's spin": OPENMP_DEFAULT}.items():
            print(f"With {name} it takes {step_seconds(arguments.steps, environment) / alone:.1f} times as long.")


if __name__ == "__main__":
    main()
