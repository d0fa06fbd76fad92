import functools

import pytest

import policyport
from tests.parity.policies import POLICIES


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    return functools.cache(
        lambda name: policyport.export_policy(POLICIES[name](), tmp_path_factory.mktemp(name)).bundle
    )


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLICYPORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def miscompile(cache_folder, monkeypatch):
    """Plants a fault in the compiler: every weight comes out 0.1% too large."""
    from policyport.native.codegen.tiling import Panels

    pack = Panels.pack
    monkeypatch.setattr(Panels, "pack", lambda panels, weights: pack(panels, weights * weights.dtype.type(1.001)))
