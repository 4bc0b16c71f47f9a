# Every target creates the virtual environment that it needs. TORCH picks the version of PyTorch.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: example test test-all lint bench

example: $(VENV)/.base
	$(BIN)/python examples/transformer.py $(ARGS)

PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal

# Every op and every back end.
test: $(VENV)/.dev
	$(PYTEST) --quick $(ARGS)

# Every combination of them.
test-all: $(VENV)/.dev
	$(PYTEST) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) numpy
	$(BIN)/pip install --quiet --editable .
	touch $@

# CUDA builds of torch bring their own Triton. The tests need one on CPU builds too, and FBGEMM where it fits.
WITH_2.13.0 := "triton==3.7.*" fbgemm-gpu-cpu==1.8.0
$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[test,lint,bench]" torch==$(TORCH) $(WITH_$(TORCH))
	touch $@
