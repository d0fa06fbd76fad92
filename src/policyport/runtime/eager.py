"""The policy itself, in eager mode. It is also the reference that every file is compared with."""

from collections.abc import Sequence

from torch import Tensor

from policyport.contract.bundle import Artifact
from policyport.contract.manifest import FORMAT_FILES, WEIGHTS
from policyport.contract.ports import Arrays
from policyport.models.step.blueprint import load_policy
from policyport.models.step.policy import Policy
from policyport.runtime.runner import Placement
from policyport.runtime.torch_runner import TorchRunner, to_array


class EagerRunner(TorchRunner):
    """Runs its own copy of the policy. With `float64` it computes, and answers, in double precision."""

    def __init__(self, policy: Policy, placement: Placement, float64: bool = False) -> None:
        policy = policy.deployed()
        super().__init__("eager", policy.spec(), placement)
        self.policy = (policy.double() if float64 else policy).to(self.device)
        self.float64 = float64
        self._input_names = self.spec.input_names

    def step(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        made = self.policy.step(self._ports(inputs))
        return [made[name] for name in self._output_names]

    def step_scores(self, inputs: list[Tensor]) -> Tensor:
        return self.policy.step(self._ports(inputs))["scores"]

    def explain(self, inputs: Arrays) -> Arrays:
        """The output ports in one pass with `scores` and `margin`, where the policy has them."""
        with self.configured():
            made = self.policy.step.run(self._ports(self.tensors(inputs)), extras=True)
        return {name: to_array(made[name]) for name in (*self._output_names, "scores", "margin") if name in made}

    def _ports(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        if self.float64:
            inputs = [x.double() if x.is_floating_point() else x for x in inputs]
        return dict(zip(self._input_names, inputs, strict=True))


def rebuild(artifact: Artifact) -> Policy:
    return load_policy(artifact.read(FORMAT_FILES["eager"]), artifact.read(WEIGHTS))


def load(artifact: Artifact, placement: Placement) -> TorchRunner:
    return EagerRunner(rebuild(artifact), placement)
