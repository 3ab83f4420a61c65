# Each target sets up .venv with what it needs. `make test PYTEST_ARGS="-k cache"` passes options on.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo lab test test-all lint setup-all

demo: $(VENV)/has-base
	@$(BIN)/nbkit demo

lab: $(VENV)/has-notebook
	$(BIN)/nbkit lab

test: $(VENV)/has-test
	$(BIN)/pytest $(PYTEST_ARGS)

test-all: setup-all
	$(BIN)/pytest --all $(PYTEST_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup-all: $(VENV)/has-test-all
	@for script in .ci/prerequisites/*; do $$script $(abspath $(BIN))/python || exit 1; done

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "nbkit needs Python 3.11 or later: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --no-compile --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@
