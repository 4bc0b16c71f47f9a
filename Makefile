# Every target creates the virtual environment that it needs. TORCH picks the version of PyTorch.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin

.PHONY: example test test-all lint bench devices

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

# Builds the kernels for Intel's, NVIDIA's and AMD's GPUs, with no GPU.
devices: $(VENV)/.intel
	$(BIN)/python -m devices --intel $(VENV)/intel $(ARGS)

$(VENV)/.intel: devices/install.sh $(VENV)/.dev
	devices/install.sh $(BIN)/python $(VENV)/intel
	touch $@

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH) numpy
	$(BIN)/pip install --quiet --editable .
	touch $@

# CUDA builds of torch bring their own Triton. The tests need one on CPU builds too, and FBGEMM where it fits.
WITH_2.13.0 := "triton==3.7.*" fbgemm-gpu-cpu==1.8.0 torchmetrics==1.0.3 tensordict pyre-extensions
# torchrec asks for FBGEMM's CUDA build, which would replace that one. Its other dependencies are listed above.
ALONE_2.13.0 := torchrec==1.8.0
$(VENV)/.dev: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[test,lint,bench]" torch==$(TORCH) torch_geometric $(WITH_$(TORCH))
	$(if $(ALONE_$(TORCH)),$(BIN)/pip install --quiet --no-deps $(ALONE_$(TORCH)))
	touch $@
