PYTHON ?= python3
VENV ?= .venv
OUT ?= review
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

# Paths reach the shell as typed: make must not expand a $ in them.
unexport DUMP OUT
export REVIEW_DUMP := $(value DUMP)
export REVIEW_OUT := $(value OUT)

.PHONY: review lab test test-long lint

review: $(VENV)/.base
	$(BIN)/servebench review $${REVIEW_DUMP:+"$$REVIEW_DUMP"} -o "$$REVIEW_OUT" $(ARGS)

lab: $(VENV)/.base
	$(BIN)/jupyter lab --notebook-dir=. --LabApp.default_url=/lab/tree/notebooks/00_overview.ipynb $(ARGS)

test: $(VENV)/.dev
	$(PYTEST) -m "not long" $(ARGS)

test-long: $(VENV)/.dev
	$(PYTEST) -m long $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit("servebench needs Python 3.11+; set PYTHON=" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.base
