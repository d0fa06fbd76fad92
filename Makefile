PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
PY := $(VENV)/bin/python

.PHONY: run setup test lint race-sb3

# The whole path, on a policy that balances CartPole.
run: setup
	$(PY) -m policyport export actor_critic_separate --env CartPole-v1 --weights models/cartpole.safetensors \
		--name cartpole -o out/cartpole
	$(PY) -m policyport check out/cartpole --env CartPole-v1
	$(PY) -m policyport bench out/cartpole --quick -o out/results.json
	$(PY) -m policyport report out/results.json -o out/report.html

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PY) -m pip install --quiet --editable ".[dev]"
	touch $@

lint: setup
	$(PY) -m ruff format --check .
	$(PY) -m ruff check .
	$(PY) -m mypy

test: lint
	OMP_NUM_THREADS=1 $(PY) -m pytest --numprocesses 2 --dist loadfile

race-sb3: setup
	$(PY) bench/race_sb3.py

include $(wildcard make/*.mk)
