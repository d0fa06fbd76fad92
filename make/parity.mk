# The whole proof of the parity check. `make test` runs a quick part of it.
PROVE_CHECK = OMP_NUM_THREADS=1 POLICYPORT_CACHE=build/prove-check-cache $(PY) -m tests.parity.proof

.PHONY: prove-check prove-check-faults prove-check-families prove-check-published

prove-check: prove-check-faults prove-check-families prove-check-published

prove-check-faults prove-check-families prove-check-published: prove-check-%: setup
	$(PROVE_CHECK) $*
