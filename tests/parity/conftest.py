import functools

import pytest

from policyport import export_policy
from policyport.cli.main import main
from tests.parity.policies import POLICIES


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    """The folder of a test policy's bundle, by name. Tests must not change it."""
    root = tmp_path_factory.mktemp("parity")
    return functools.cache(lambda name: export_policy(POLICIES[name](), root / name).bundle.path)


@pytest.fixture
def check(capsys, tmp_path):
    """Runs `policyport check`, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["check", "--failures", str(tmp_path / "failures"), *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run
