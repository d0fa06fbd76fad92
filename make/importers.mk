# Checkpoints of rsl_rl, rl_games, XuanCe and RLlib. `make test` replays the recordings that are in the repository.
LIBRARIES := build/libraries
RECORDED := tests/importers/libraries/recorded
RSL_RL := 2.3.3 3.3.0 4.0.1 5.0.1 6.1.0
RL_GAMES := 1.6.1 1.6.5

.PHONY: test-libraries record-libraries

# Every recorded checkpoint, exported and run on each backend.
test-libraries: setup
	OMP_NUM_THREADS=1 $(PY) -m pytest tests/importers/libraries -m slow --numprocesses 2

# Each library goes into a folder of its own, without its dependencies: they conflict, and most go unused.
INTO = $(PY) -m pip install --quiet --no-compile --target $@
$(LIBRARIES)/shared: | setup
	$(INTO) --no-deps tensordict orjson pyvers importlib_metadata zipp GitPython gitdb smmap tensorboard tensorboardX \
		absl-py psutil gym==0.26.2 gym_notices tqdm pettingzoo imageio pandas pyarrow dm_tree wrapt attrs lz4 msgpack \
		ormsgpack click jsonschema jsonschema-specifications referencing rpds-py requests urllib3 idna certifi \
		charset-normalizer python-dateutil six pytz

# Ray 2.5 needs the Python, NumPy and gymnasium of its day, so it has an environment of its own.
OLD_RAY := $(CURDIR)/$(LIBRARIES)/for-ray-2.5
$(OLD_RAY):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge python=3.11 pip
	$@/bin/python -m pip install --quiet ray==2.5.1 torch==2.13.0 numpy==1.26.4 gymnasium==0.26.3 "pandas<2.2" \
		pyarrow==12.0.1 dm_tree lz4 "scipy<1.14" "scikit-image<0.23" "protobuf<4.24" tensorboardX tabulate
	$@/bin/python -m pip install --quiet --no-deps "setuptools<70"

$(LIBRARIES)/%: | setup
	$(INTO) --no-deps --ignore-requires-python $(subst @,==,$*)

# $(call record,recorder,library@version)
record = $(MAKE) --silent $(LIBRARIES)/$(2) $(LIBRARIES)/shared && OMP_NUM_THREADS=1 RAY_USAGE_STATS_ENABLED=0 \
	PYTHONPATH=$(LIBRARIES)/$(2):$(LIBRARIES)/shared $(PY) tests/importers/libraries/record_$(1).py $(RECORDED)

# Saves the checkpoints again with the real libraries, and records their own actions.
record-libraries: setup | $(OLD_RAY)
	$(foreach version,$(RSL_RL),$(call record,rsl_rl,rsl-rl-lib@$(version)) &&) true
	$(foreach version,$(RL_GAMES),$(call record,rl_games,rl-games@$(version)) &&) true
	$(call record,xuance,xuance@1.4.4)
	OMP_NUM_THREADS=1 RAY_USAGE_STATS_ENABLED=0 $(OLD_RAY)/bin/python tests/importers/libraries/record_rllib.py $(RECORDED)
	$(call record,rllib,ray@2.61.0)
