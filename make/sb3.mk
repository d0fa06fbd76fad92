# Past releases of Stable-Baselines3, each in a folder of its own that goes on PYTHONPATH.
SB3_RELEASES := 0.6.0 0.8.0 0.10.0 1.0 1.2.0 1.6.2 1.7.0

.PHONY: test-sb3-releases fuzz-readers

build/sb3-gym/.installed: | setup
	$(PY) -m pip install --quiet --no-deps --upgrade --target $(@D) gym==0.23.1 gym-notices pandas
	touch $@

build/sb3/%/.installed: | build/sb3-gym/.installed
	$(PY) -m pip install --quiet --no-deps --upgrade --target $(@D) stable-baselines3==$* \
		$(if $(filter 1.6.2 1.7.0,$*),sb3-contrib==$*)
	touch $@

test-sb3-releases: $(SB3_RELEASES:%=build/sb3/%/.installed)
	OMP_NUM_THREADS=1 $(PY) -m pytest -m slow tests/importers/sb3/test_old_releases.py

fuzz-readers: setup
	OMP_NUM_THREADS=1 $(PY) -m pytest -m slow tests/importers/readers
