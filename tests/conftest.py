import importlib

import pytest

# Importing the package first switches off the runtimes' telemetry for every test.
importlib.import_module("policyport")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("no CUDA device")
