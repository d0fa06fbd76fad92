PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
# The version that the published figures were taken with. Any torch from 2.11 on works.
TORCH ?= torch==2.13.0

.PHONY: run setup test lint

run: setup
	$(PY) -m policyport --help

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet "$(TORCH)"
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@

lint: setup
	$(PY) -m ruff format --check .
	$(PY) -m ruff check .
	$(PY) -m mypy

test: lint
	OMP_NUM_THREADS=1 $(PY) -m pytest --numprocesses 2 --dist loadfile

include $(wildcard make/*.mk)
