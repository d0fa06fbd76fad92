# The GPU tests and benchmarks. They install nothing, and run in the project's environment if there is one.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(PY),python3)
GPU_OUT ?= out/gpu
GPU_JOBS ?= 4
# More options for `policyport suite`.
GPU_SWEEP ?= --processes 3 --seconds 0.03
ON_GPU = OMP_NUM_THREADS=1 PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON)

.PHONY: gpu gpu-present gpu-test gpu-bench gpu-race

gpu: gpu-test gpu-race

# Without a device every GPU test would be skipped, which must not look like a pass.
gpu-present:
	@$(ON_GPU) -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} sees no CUDA device. Set GPU_PYTHON to a Python whose torch does.')"

gpu-test: gpu-present
	$(ON_GPU) -m pytest tests/runtime -m gpu --numprocesses $(GPU_JOBS)

gpu-bench: gpu-present
	$(ON_GPU) -m policyport suite -o $(GPU_OUT) --device cpu,cuda --threads 1 --reuse-workers --max-call 0.05 \
		--jobs $(GPU_JOBS) $(GPU_SWEEP)

gpu-race: gpu-bench
	$(ON_GPU) bench/race_cuda.py $(GPU_OUT)/bundles/* > $(GPU_OUT)/race-cuda.md
	@grep -E '^(##|Geometric)' $(GPU_OUT)/race-cuda.md
