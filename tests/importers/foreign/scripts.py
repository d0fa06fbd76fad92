"""Modules written in the ways that projects export their policies."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ELU(), nn.Linear(16, outputs))


class Normalized(nn.Module):
    """A width of one also runs, by broadcasting. It is saved in training mode."""

    def __init__(self):
        super().__init__()
        self.mean, self.actor = nn.Buffer(torch.randn(1, 11)), mlp(11, 3)
        self.dropout, self.norm = nn.Dropout(0.5), nn.BatchNorm1d(11)
        self.norm.running_mean.normal_()

    def forward(self, x):
        if self.training:
            self.mean = 0.5 * (self.mean + x.mean(0))
        return self.actor(self.dropout(self.norm(x - self.mean)))


class Estimator(nn.Module):
    """No layer has the input's width."""

    def __init__(self):
        super().__init__()
        self.estimator, self.actor = mlp(30, 5), mlp(12, 3)

    def forward(self, x):
        latent = nn.functional.normalize(self.estimator(x[:, 7:]), dim=-1)
        return self.actor(torch.cat([x[:, :7], latent], 1))


class Unbatched(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 9))

    def forward(self, x):
        return torch.mv(self.weight, x).tanh()


class MixesRows(nn.Module):
    """It runs on a batch, and is wrong there."""

    def __init__(self):
        super().__init__()
        self.actor = mlp(6, 3)

    def forward(self, x):
        return self.actor(x / (1 + x.norm()))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.walk, self.recover = mlp(6, 3), mlp(6, 3)

    def forward(self, x):
        if bool(x[0, 0] > 0.3):
            return self.recover(x)
        return self.walk(x)


class HiddenLstm(nn.Module):
    """As legged_gym writes it. The buffers are saved as training left them."""

    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.LSTM(7, 8, 2), mlp(8, 3)
        self.hidden_state, self.cell_state = nn.Buffer(torch.randn(2, 1, 8)), nn.Buffer(torch.randn(2, 1, 8))

    def forward(self, x):
        out, (h, c) = self.memory(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.actor(out.squeeze(0))

    @torch.jit.export
    def reset_memory(self):
        self.hidden_state[:] = 0.0
        self.cell_state[:] = 0.0


class _Gru(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.h = nn.GRU(7, 8), torch.full((1, 1, 8), 0.25)

    def forward(self, x):
        out, h = self.rnn(x.unsqueeze(0), self.h)
        self.h = h
        return out[0]


class AssignedGru(nn.Module):
    """Memory in a submodule's plain attribute, which starts away from zero. There is no reset method."""

    def __init__(self):
        super().__init__()
        self.core, self.actor, self.last_latent = _Gru(), mlp(8, 3), torch.zeros(0)

    def forward(self, x):
        self.last_latent = self.core(x)
        return self.actor(self.last_latent)


class ShiftedHistory(nn.Module):
    """Writes parts of its buffer and of its input in place, and returns more than the action."""

    def __init__(self):
        super().__init__()
        self.history, self.encoder, self.actor = nn.Buffer(torch.zeros(1, 4, 5)), mlp(20, 6), mlp(11, 3)

    def forward(self, x):
        x[:, :2] *= 0.25
        self.history[:, :-1] = self.history[:, 1:].clone()
        self.history[:, -1] = x
        latent = self.encoder(self.history.flatten(1))
        return self.actor(torch.cat([latent, x], 1)), latent


class Counter(nn.Module):
    """Refreshes its latent on every third step."""

    def __init__(self):
        super().__init__()
        self.steps, self.latent, self.encoder, self.actor = 0, torch.zeros(1, 4), mlp(5, 4), mlp(9, 3)

    def forward(self, x):
        self.steps += 1
        if self.steps % 3 == 0:
            self.latent = self.encoder(x)
        return self.actor(torch.cat([x, self.latent], 1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.actor = nn.Linear(5, 8), nn.RMSNorm(8), mlp(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.actor(self.norm(self.layer(self.embed(x.view(-1, 4, 5)) + torch.arange(4)[:, None] / 4)[:, -1]))


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.actor = nn.LSTM(7, 8), mlp(8, 3)

    def forward(self, obs, state: tuple[Tensor, Tensor] | None = None):
        out, state = self.memory(obs.unsqueeze(0), state)
        return self.actor(out.squeeze(0)), state


class Step(NamedTuple):
    value: Tensor
    actions: Tensor


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.actor = mlp(30, 4), mlp(10, 4)

    def forward(self, proprio, history, scale: float = 0.5):
        y = self.actor(torch.cat([proprio, self.encoder(history)], 1))
        return Step(y[:, :1], y[:, 1:] * scale)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(10, 3)

    def forward(self, a, b):
        return self.actor(torch.cat([a, b], 1))


class AnyLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(5, 3)

    def forward(self, x):
        return self.actor(x.view(x.size(0), -1, 5).mean(1))


class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = mlp(5, 3)

    def forward(self, x):
        mean = self.actor(x)
        return mean + 0.01 * torch.randn_like(mean)


class GrowingList(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.seen = mlp(5, 3), [torch.zeros(1, 5)]

    def forward(self, x):
        self.seen.append(x)
        return self.actor(self.seen[-2])
