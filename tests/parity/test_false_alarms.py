import pytest

from policyport import check_bundle
from policyport.models.catalogue import FAMILIES
from policyport.parity.check import check_runner
from policyport.parity.reference import Reference
from policyport.runtime.eager import EagerRunner
from policyport.runtime.runner import Placement
from tests.parity.published import published_exports
from tests.parity.trained import Mould, as_if_trained, with_every_port


@pytest.mark.parametrize("family", ["gaussian_lstm", "option_critic", "c51"])
def test_exports_with_trained_scales_pass(family, tmp_path):
    """`make prove-check` runs 20 seeds of every family."""
    policies = [with_every_port(as_if_trained(family, seed)) for seed in (100, 101)]
    mould = Mould(policies[0])
    for policy in policies:
        assert mould.export(policy, tmp_path / "bundle").report.passed
    assert check_bundle(tmp_path / "bundle", backends="native", seed=1).passed


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_in_any_batch_size_is_within_the_bounds(family):
    policy = with_every_port(as_if_trained(family, 100))
    verdict = check_runner(EagerRunner(policy, Placement()), Reference.of_policy(policy))
    assert verdict.passed, verdict.reason
    assert verdict.share_of_bound < 0.5
    assert verdict.rows > 4 * verdict.excused_rows


@pytest.mark.parametrize(("file", "source", "options"), list(published_exports()), ids=lambda x: getattr(x, "name", ""))
def test_authors_own_exports_pass_against_their_checkpoints(file, source, options):
    report = check_bundle(file, against=source, source_options=options)
    assert report.passed, report.summary()
