PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest

.PHONY: test test-slow lint demo benchmark-gpu notebooks test-oldest test-package

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

# Installs nothing, so it runs where there is no network. LENGTHS is a CSV file of lengths.
benchmark-gpu: export PYTHONPATH = .
benchmark-gpu: ANY_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
benchmark-gpu:
	$(ANY_PYTHON) -m pytest -m cuda; tests=$$?; $(ANY_PYTHON) benchmarks/gpu.py $(LENGTHS) && exit $$tests

# Runs the notebooks again and keeps their outputs, without progress bars and warnings' paths.
notebooks: export HF_HUB_DISABLE_PROGRESS_BARS = 1
notebooks: export PYTHONWARNINGS = ignore:IProgress,ignore::FutureWarning
notebooks: export DS_ACCELERATOR = cpu
notebooks: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute --inplace notebooks/*.ipynb

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist worksteal

test-package: $(VENV)/.installed
	PYTHON=$(BIN)/python .ci/check-package

# torch goes in first and alone, so that the constraints file decides which build is fetched.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt torch
	$(OLDEST)/bin/pip install -q -c constraints-oldest.txt -e ".[dev]"
	touch $@
