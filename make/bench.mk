.PHONY: bench-families prove-harness prove-gate results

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

# The published results: every family on every CPU backend. Run it on an idle machine.
results: setup
	$(PY) -m policyport suite -o build/results --threads 1 --seconds 0.1 --reuse-workers
	cp build/results/results.json results/
	$(PY) -m policyport report results/results.json -o results/report.html -o results/report.md -o results/latency.png
