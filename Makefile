PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA ?= 13
GPU_VENV := .venv-cu$(CUDA)
# These share the exports of the released architectures and of the families, or just even out the two jobs.
BACKEND_TESTS := tests/engines/test_released_size.py tests/engines/test_family_builds.py tests/runtime/backends \
	tests/runtime/planning tests/integrations/server tests/integrations/test_accelerate.py \
	tests/exporters/test_cuda_kernels.py

.PHONY: demo test test-backends test-others lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/halovae demo -o demo

# Most tests use one core, so they run as two jobs of about equal length, on one thread each.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 test-backends test-others

test-backends: $(VENV)/.dev
	$(BIN)/pytest $(BACKEND_TESTS)

test-others: $(VENV)/.dev
	$(BIN)/pytest $(addprefix --ignore ,$(BACKEND_TESTS))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(GPU_VENV)/.installed
	$(GPU_VENV)/bin/python scripts/gpu_check.py -o gpu-report/report.md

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
