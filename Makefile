PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= 13
GPU_VENV := .venv-cu$(CUDA)
# Most tests use one core, so each core gets a worker of one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --dist worksteal

.PHONY: demo test test-all lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/halovae demo -o demo

test: $(VENV)/.dev
	$(PYTEST)

test-all: $(VENV)/.dev
	$(PYTEST) -m ""

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python -m benchmarks.gpu_check

# An environment of its own, since onnxruntime-gpu cannot share one with onnxruntime. PyPI's torch is for CUDA 13.
.venv-cu12/.installed: TORCH_INDEX := --extra-index-url https://download.pytorch.org/whl/cu126
.venv-cu%/.installed: pyproject.toml constraints.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -c constraints.txt $(TORCH_INDEX) -e '.[gpu-check-cu$*]'
	touch $@

# One stamp per extra of pyproject.toml.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
