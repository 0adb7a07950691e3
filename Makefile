PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo install test test-more test-slow test-device lint keys api docs

demo: install
	$(BIN)/python -m experiments.demo

install: $(VENV)/.installed

$(VENV)/.installed: setup.py pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ed_jax needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not (thorough or slow)" --quick-compile

test-more: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "thorough and not slow" --quick-compile

test-slow: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "(thorough or slow) and not optimized" --quick-compile
	$(BIN)/python -m pytest -n 2 --dist worksteal -m optimized

test-device: install
	$(BIN)/python tests/device.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build --strict

keys: install
	$(BIN)/python docs/keys.py > docs/keys.md

api: install
	$(BIN)/python docs/api.py > docs/api.md
