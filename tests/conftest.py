import importlib

import pytest

# Importing the package first switches off the runtimes' telemetry for every test.
importlib.import_module("policyport")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not importlib.import_module("torch").cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_native_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of compiled code."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POLICYPORT_CACHE", str(tmp_path_factory.mktemp("native-cache")))
        yield
