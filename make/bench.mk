.PHONY: bench-families prove-harness prove-gate

# Every family on every backend under pytest-benchmark, then a report of what it saved.
bench-families: setup
	mkdir -p build
	$(PY) -m pytest bench/test_act.py --benchmark-json build/pytest-benchmark.json
	$(PY) -m policyport report build/pytest-benchmark.json -o build/pytest-benchmark.html

# These two run on the real clock, which is why they are not tests.
prove-harness: setup
	PYTHONPATH=. $(PY) bench/prove_harness.py

prove-gate: setup
	PYTHONPATH=. $(PY) bench/prove_gate.py
