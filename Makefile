PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

# Containers often set this, and then every command that a test starts compiles JAX's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-slow lint verify benchmarks

demo: install
	$(BIN)/flaxformer-lite train

install: $(VENV)/.with-pretrained

# These two need neither PyTorch nor a network.
OFFLINE = $(BIN)/pytest -q -n 2 --dist worksteal --ignore tests/verify --ignore tests/compilers

test: $(VENV)/.with-test
	$(OFFLINE) -m 'not slow' $(ARGS)

# Whole trainings, and the real command.
test-slow: $(VENV)/.with-test
	$(OFFLINE) -m slow $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Against PyTorch and transformers, in Chromium and llama.cpp, in a notebook kernel, and from a wheel.
verify: $(VENV)/.with-verify
	$(BIN)/pytest -q -n 2 --dist worksteal tests/verify $(ARGS)

benchmarks: $(VENV)/.with-benchmarks
	$(BIN)/python -m experiments.benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# An empty file for each extra notes that it is installed.
$(VENV)/.with-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(VENV) --editable '.[$*]'
	touch $@
