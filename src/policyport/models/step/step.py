"""The control step: one pure, scriptable function from named inputs to named outputs."""

from torch import Tensor, nn

from policyport.models.network import Network
from policyport.models.step.encoder import Encoder
from policyport.models.step.heads import Head
from policyport.models.step.memory import Memory


class Step(nn.Module):
    """Encode, recall, run the network, choose the action, remember.

    The result holds every output port and `scores`, among other values.
    """

    __constants__ = ("reads_reward", "samples", "network_noise", "extras")

    def __init__(
        self,
        encoder: Encoder,
        memory: Memory | None,
        network: Network,
        head: Head | None,
        network_noise: int,
        extras: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.network, self.head = encoder, network, head
        # Views that read only the newest observation need no `state` port.
        self.memory = memory if memory is not None and memory.sizes else None
        self.stateless_views = memory if self.memory is None else None
        self.reads_reward = memory is not None and memory.reads_reward
        self.samples = head is not None and head.noise_size > 0
        self.network_noise, self.extras = network_noise, extras

    def forward(self, ports: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.run(ports, self.extras)

    def run(self, ports: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        inputs: dict[str, Tensor] = self.encoder(ports)
        timelines: list[Tensor] = []
        if self.reads_reward:
            inputs["rewards"] = ports["reward"]
        if self.memory is not None:
            views, timelines = self.memory.read(ports["state"], inputs)
            inputs.update(views)
        if self.stateless_views is not None:
            inputs.update(self.stateless_views.present(inputs))
        if self.samples:
            inputs["noise"] = ports["noise"][:, : self.network_noise]
        if self.network_noise > 0:
            ports = ports.copy()
            ports["noise"] = ports["noise"][:, self.network_noise :]
        made = self.network.act(inputs, extras)
        if self.head is not None:
            made.update(self.head(made, ports))
        if self.memory is not None:
            made["next_state"] = self.memory.write(timelines, made)
        return made
