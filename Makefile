# Every target does its own set-up, in .venv.
PYTHON ?= python3
# On Linux this is the build for NVIDIA GPUs, and mink takes a GPU where torch can use one.
TORCH ?= torch==2.13.0

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# Two tests at a time, each on one thread unless it asks for more. Those must sleep when they wait, and not spin.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist worksteal
# pip does not notice an edit to the C++, so make does.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# With no compiler mink installs without its extension. No stamp is left then, so the next run tries again.
stamp_if_built = @if $(BIN)/python -c 'import importlib.util as u; raise SystemExit(not u.find_spec("_mink_native"))'; \
	then touch $(1); \
	else echo 'The fast CPU backend was not built. Install a C++20 compiler, such as g++, and run make again.' >&2; fi

.PHONY: demo test test-full test-versions lint install

demo: install
	$(BIN)/python train.py experiment=demo

test: lint
	$(PYTEST)

# By its name, pip takes the mink that is installed and does not build it again.
test-full: test
	$(PIP) 'mink-sparse[open3d,spconv-cpu,submitit,synthia]'
	$(PYTEST) -m slow
	scripts/sanitize.sh

test-versions:
	scripts/check_versions.sh

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

install: .venv/install.stamp

.venv/torch.stamp:
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	touch $@

.venv/install.stamp: .venv/torch.stamp $(BUILD_INPUTS)
	$(PIP) -e .
	$(call stamp_if_built,$@)

.venv/dev.stamp: .venv/torch.stamp $(BUILD_INPUTS)
	$(PIP) -e '.[dev]'
	$(call stamp_if_built,$@ .venv/install.stamp)
