# Runs exported files where they are deployed: old ONNX Runtimes, C++ programs and a browser.
# Needs micromamba, CMake, a C++20 compiler, Node.js 26, and Chromium or apt-get.
TARGETS_DIR := $(CURDIR)/build/targets
TARGETS_TOOLS := $(TARGETS_DIR)/tools
OLD_ONNXRUNTIMES := $(TARGETS_DIR)/onnxruntime-1.11.1 $(TARGETS_DIR)/onnxruntime-1.16.3

.PHONY: test-targets test-onnx-passes targets-cpp targets-chromium

test-targets: setup $(OLD_ONNXRUNTIMES) targets-cpp targets-chromium export/web/node_modules/.package-lock.json
	OMP_NUM_THREADS=1 $(PY) -m pytest -m slow tests/export/test_deployment.py

# Many more random graphs through the ONNX rewrites than `make test` takes.
test-onnx-passes: setup
	OMP_NUM_THREADS=1 $(PY) -m pytest -m slow tests/export/test_onnx_passes.py

# ONNX Runtime 1.11 has no wheel for a Python after 3.9.
$(TARGETS_TOOLS):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge \
		python=3.9 pip 'onnxruntime-cpp=1.16.3=*cpu' nlohmann_json

$(TARGETS_DIR)/onnxruntime-%: | $(TARGETS_TOOLS)
	$(TARGETS_TOOLS)/bin/python -m pip install --quiet --target $@ onnxruntime==$* 'numpy<2'

targets-cpp: setup | $(TARGETS_TOOLS)
	cmake -S export/cpp -B $(TARGETS_DIR)/cpp --log-level=WARNING \
		"-DCMAKE_PREFIX_PATH=$(TARGETS_TOOLS);$$($(PY) -c 'import torch; print(torch.__path__[0])')"
	cmake --build $(TARGETS_DIR)/cpp --target replay_onnxruntime replay_libtorch

targets-chromium:
	@test -n "$$CHROMIUM" || command -v chromium > /dev/null || { apt-get update -qq && apt-get install -qq --yes chromium; }

export/web/node_modules/.package-lock.json: export/web/package-lock.json
	npm ci --silent --prefix export/web
