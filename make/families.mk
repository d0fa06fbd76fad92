.PHONY: test-families race-families train-examples

# Every family at its default sizes on every CPU backend, greedy and with every port.
test-families: setup
	OMP_NUM_THREADS=1 $(PY) -m pytest -m slow tests/models

race-families: setup
	OMP_NUM_THREADS=1 $(PY) bench/race_plain_export.py $(ARGS)

train-examples: setup
	for script in models/train_*.py; do OMP_NUM_THREADS=1 $(PY) $$script || exit 1; done
	OMP_NUM_THREADS=1 $(PY) models/evaluate.py
