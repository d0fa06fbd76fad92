import pytest

from tests.importers.libraries.replay import Run


@pytest.fixture
def copy(tmp_path):
    return lambda name: Run(name, tmp_path)
