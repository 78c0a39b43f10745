#!/usr/bin/env bash
# Checks the far ends of what mink supports, the newest Python with the oldest torch, and the extras that need no GPU.
#
#   [PYTHON=python3.13] [TORCH='torch==2.11.*'] scripts/check_versions.sh [ENVIRONMENT]
#
# The environment, by default build/versions, is kept for the next run: on Linux torch is a download of several GB.
set -euo pipefail
cd "$(dirname "$0")/.."
environment=${1:-build/versions}
python=$environment/bin/python

[ -x "$python" ] || "${PYTHON:-python3.13}" -m venv "$environment"
"$python" -m pip install --quiet --no-compile "${TORCH:-torch==2.11.*}" '.[open3d,spconv-cpu,submitit,synthia]' hypothesis pytest
"$python" -m mink doctor

export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE
"$python" -m pytest -q -k 'not cuda and not avx2 and not portable' \
  tests/test_package.py tests/released tests/engine/operators tests/nn tests/cli/test_train.py \
  tests/cli/test_resume.py::test_a_run_that_is_stopped_twice_ends_with_the_same_bits
"$python" -m pytest -q -rs -m 'slow or not slow' \
  tests/engine/backends/test_spconv.py tests/data/datasets/test_synthia.py \
  'tests/cli/test_clusters.py::test_a_sweep_runs_through_submitit_and_a_requeued_job_goes_on[1]' \
  tests/cli/test_view.py::test_the_window_shows_the_points_in_the_legend_s_colours
