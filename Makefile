PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-backends test-others lint gpu-check

demo: $(VENV)/.demo
	$(BIN)/halovae demo -o demo

# Triton's interpreter uses one core, so its tests run beside the others. More threads would only compete with it.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 test-backends test-others

test-backends: $(VENV)/.dev
	$(BIN)/pytest tests/runtime/backends

test-others: $(VENV)/.dev
	$(BIN)/pytest --ignore tests/runtime/backends

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu-check: $(VENV)/.dev $(VENV)/.bench
	$(BIN)/python scripts/gpu_check.py -o gpu-report/report.md

# One stamp per extra of pyproject.toml.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$*]'
	touch $@
