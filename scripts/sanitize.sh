#!/usr/bin/env bash
# Builds the extension with AddressSanitizer and UndefinedBehaviorSanitizer, and runs the engine's tests on that build.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -g1"
CXXFLAGS=$flags "$python" -m pip install --quiet --no-deps --no-cache-dir --target "$build/package" \
  -C cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1 .
mkdir "$build/module"
mv "$build"/package/_mink_native* "$build/module"

# Python is not built with the sanitizers, so their runtime goes first. It frees little at exit, so leaks are not checked.
export LD_PRELOAD="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
export ASAN_OPTIONS=detect_leaks=0
"$python" - "$build/module" <<'PYTHON'
import importlib.machinery
import importlib.util
import sys

import pytest
import torch  # noqa: F401, before the extension

# By its path, since an editable install would find the ordinary build first.
spec = importlib.machinery.PathFinder.find_spec("_mink_native", [sys.argv[1]])
sys.modules["_mink_native"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
# The sanitizer holds on to freed memory, and other processes would not load this build.
# At -O1 no path fuses its multiply-adds, so they cannot be told apart by their rounding.
skipped = "not forcing_a_path and not reference and not cuda and not baseline and not workers and not usable_extension or cpu_is_the or agrees_with_the"
tests = ["tests/engine", "tests/data/test_kernels.py"]
tests += ["tests/nn/test_layers.py", "tests/nn/test_fused_norm.py", "tests/nn/test_saved_tensors.py"]
tests += ["tests/nn/test_int8.py"]
sys.exit(pytest.main(["-q", "--capture=sys", *tests, "-k", skipped]))
PYTHON
