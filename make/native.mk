# The native backend: its long tests, and the race against other runtimes.
RACE := build/race
# A folder with one trained policy in each subfolder.
POLICIES ?= ../shared/policies

.PHONY: test-native test-native-arm race-native race-native-prepare

# Hundreds of random graphs.
test-native: setup
	OMP_NUM_THREADS=1 $(PY) -m pytest tests/native -m slow --numprocesses 2

# Needs qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. `make test` skips these tests without them.
test-native-arm: setup
	qemu-aarch64 --version && aarch64-linux-gnu-gcc --version
	OMP_NUM_THREADS=1 $(PY) -m pytest tests/native/test_compile.py -k aarch64

# Without their dependencies: the project's own environment has those, and OpenVINO's telemetry stays out.
$(RACE)/peers: | setup
	$(PY) -m pip install --quiet --no-deps --target $@ openvino==2026.5.1 emx-onnx-cgen==1.4.0 emx-regex-cgen==0.2.0

RACE_NATIVE = OMP_NUM_THREADS=1 PYTHONPATH=$(RACE)/peers $(PY) bench/race_native.py --work $(RACE) \
	$(addprefix --policies ,$(wildcard $(POLICIES)))

# Exports the policies and builds the peers' code, which is kept, so that the race itself is short.
race-native-prepare: $(RACE)/peers
	$(RACE_NATIVE) --prepare

race-native: $(RACE)/peers
	$(RACE_NATIVE) --output results/race-native.md
