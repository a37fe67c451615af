# Each target builds its own environment, so both work on a fresh machine.
PYTHON ?= python3
# `make test DEVICE=cuda` and `make bench DEVICE=cuda` use a GPU.
DEVICE =

.PHONY: demo test test-pycuda bench

demo: .venv-demo/installed
	.venv-demo/bin/python -m fuser demo

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest -q -n auto $(addprefix --device=,$(DEVICE))

# The real PyCUDA, on the stand-in driver. Building it takes a C++ compiler and two minutes.
test-pycuda: .venv/installed build/pycuda/installed
	PYTHONPATH=build/pycuda/site .venv/bin/python -m tools.libcuda -m pytest -q tests/with_pycuda

bench: .venv/bench-installed
	.venv/bin/python -m tools.bench $(addprefix --device=,$(DEVICE))

.venv-demo/installed: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e '.[test]'
	touch $@

.venv/bench-installed: .venv/installed
	.venv/bin/pip install -q -e '.[bench]'
	touch $@

build/pycuda/installed: tools/build_pycuda.py | .venv/installed
	.venv/bin/python -m tools.build_pycuda build/pycuda
	touch $@
