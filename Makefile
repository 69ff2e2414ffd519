# Each target makes the environment that it needs under .venvs/, and reuses it.
PYTHON ?= python3
TEST := .venvs/test/bin
DEMO := .venvs/demo/bin
UV := .venvs/uv/bin/uv
DOUBLE := .venvs/cuda/bin/python tests/cuda/double.py

# Packages are installed uncompiled, and the tests start many interpreters, so keep the bytecode.
unexport PYTHONDONTWRITEBYTECODE

# `test-gpu` and `bench` install nothing if this Python already has torch and pytest.
HAS_TOOLS = $(shell $(PYTHON) -c "import torch, pytest" 2>/dev/null && echo yes)
HOST = $(if $(HAS_TOOLS),PYTHONPATH=$(CURDIR) $(PYTHON),$(TEST)/python)

.PHONY: demo docs test test-cuda test-slow lint test-gpu bench test-versions host-tools

demo: .venvs/demo/ready
	OMP_NUM_THREADS=1 $(DEMO)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/gpt2.py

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

docs: .venvs/test/ready
	$(TEST)/mkdocs build --strict --site-dir build/site

test-gpu: host-tools
	$(HOST) bench/run.py tests

bench: host-tools
	$(HOST) bench/run.py benchmarks

host-tools:
	$(if $(HAS_TOOLS),@true,$(MAKE) .venvs/test/ready)

test-versions: test-torch-oldest test-torch-newest

# The oldest torch that pyproject.toml allows, and whatever the index has as the newest today.
torch-oldest := torch==$(shell sed -n 's/.*"torch>=\(.*\)",/\1/p' pyproject.toml).0
torch-newest := torch

test-torch-%: torch-%-environment
	.venvs/torch-$*/bin/python -m pytest

# Torch goes in alone and first, so that no other package can hold it back. uv reads none of pip's
# settings, so a site's constraints do not either.
torch-%-environment: .venvs/uv/ready
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venvs/torch-$*
	$(UV) pip install --quiet --python .venvs/torch-$* --upgrade $(torch-$*)
	$(UV) pip freeze --quiet --python .venvs/torch-$* | grep '^torch==' | tee .venvs/torch-$*/torch.txt
	$(UV) pip install --quiet --python .venvs/torch-$* -r .venvs/torch-$*/torch.txt --editable '.[test,trl,lightning]'

.venvs/uv/ready:
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv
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
