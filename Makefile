# Each target makes the environment that it needs under .venvs/, and reuses it.
PYTHON ?= python3
TEST := .venvs/test/bin
DEMO := .venvs/demo/bin
DOUBLE := .venvs/cuda/bin/python tests/cuda/double.py

# Packages are installed uncompiled, and the tests start many interpreters, so keep the bytecode.
unexport PYTHONDONTWRITEBYTECODE

# `test-gpu` and `bench` install nothing if this Python already has torch and pytest.
HAS_TOOLS = $(shell $(PYTHON) -c "import torch, pytest" 2>/dev/null && echo yes)
HOST = $(if $(HAS_TOOLS),PYTHONPATH=$(CURDIR) $(PYTHON),$(TEST)/python)

.PHONY: demo test test-cuda test-slow lint test-gpu bench test-versions host-tools

demo: .venvs/demo/ready
	$(DEMO)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/gpt2.py

test: .venvs/test/ready
	$(TEST)/python -m pytest

test-cuda: .venvs/cuda/ready
	$(DOUBLE) -m pytest tests/cuda

test-slow: .venvs/test/ready .venvs/cuda/ready
	$(TEST)/python -m pytest -m slow
	DOUBLE_COMPILES=1 $(DOUBLE) -m pytest tests/cuda -m 'slow or not slow'

lint: .venvs/test/ready
	$(TEST)/ruff check .
	$(TEST)/ruff format --check .
	$(TEST)/mypy
	@# import-linter follows no symlinks, so it reads a copy laid out as the wheel is.
	rm -rf build/layers && mkdir -p build/layers && cp -RL tshard build/layers
	touch build/layers/tshard/kernels/__init__.py
	cd build/layers && ../../$(TEST)/lint-imports --no-cache ../../pyproject.toml

test-gpu: host-tools
	$(HOST) bench/run.py tests

bench: host-tools
	$(HOST) bench/run.py benchmarks

host-tools:
	$(if $(HAS_TOOLS),@true,$(MAKE) .venvs/test/ready)

test-versions: test-torch-2.11 test-torch-2.13 test-torch-newest

torch-2.11 := torch==2.11.0 triton==3.6.0
torch-2.13 := torch==2.13.0 triton==3.7.1
torch-newest := --upgrade torch

test-torch-%: .venvs/torch-%/installed
	.venvs/torch-$*/bin/python -m pytest

.PRECIOUS: .venvs/torch-%/installed
.venvs/torch-%/installed: pyproject.toml
	$(PYTHON) -m venv .venvs/torch-$*
	.venvs/torch-$*/bin/pip install --quiet $(torch-$*) --editable '.[test,trl,lightning]'
	touch $@

.venvs/cuda/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venvs/cuda
	.venvs/cuda/bin/pip install --quiet --no-compile torch==2.14.1 $$(grep ^transformers constraints.txt) --editable '.[test]'
	touch $@

extras-demo := models
extras-test := dev

.PRECIOUS: .venvs/%/ready
.venvs/%/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venvs/$*
	.venvs/$*/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[$(extras-$*)]'
	touch $@
