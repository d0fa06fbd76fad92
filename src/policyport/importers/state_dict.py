"""A checkpoint's tensors, handed out as layers, with a record of which ones were used."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.importers.readers.limits import brief, listing
from policyport.models.blocks.recurrent import Recurrent

_LIVE_ROUTE = "If the network is your own, load it with its code and pass the live model to import_policy."
_GATES = {"lstm": 4, "gru": 3}


class StateDict:
    """Layers get their sizes from the tensors, so a file cannot ask for more memory than it holds."""

    def __init__(self, saved: Any, label: str, advice: str = _LIVE_ROUTE) -> None:
        """`advice` is the next step where weights are missing or left over."""
        if not isinstance(saved, Mapping) or not saved or not all(isinstance(key, str) for key in saved):
            raise InputError(f"{label} holds {brief(saved)} where the weights should be. Save the model again.")
        self.label, self._advice, self._saved, self._used = label, advice, saved, set[str]()

    def __contains__(self, key: str) -> bool:
        return key in self._saved

    def has(self, prefix: str) -> bool:
        """Whether the submodule of this name has any weight."""
        return any(key.startswith(f"{prefix}.") for key in self._saved)

    def modules(self, prefix: str = "") -> list[str]:
        """The names directly under `prefix`, which is empty or ends with a dot."""
        names = (key.removeprefix(prefix).partition(".")[0] for key in self._saved if key.startswith(prefix))
        return [prefix + name for name in dict.fromkeys(names)]

    def rank(self, key: str) -> int | None:
        value = self._saved.get(key)
        return value.dim() if isinstance(value, Tensor) else None

    def take(self, key: str, *shape: int | None) -> Tensor:
        """A finite float32 copy. None in `shape` stands for any size."""
        if key not in self._saved:
            raise InputError(f"{self.label} has no weight {key}, only {listing(self._saved)}. {self._advice}")
        value = self._saved[key]
        if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
            raise InputError(f"{self.label} holds {brief(value)} where {key} should be. Save the model again.")
        if value.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, value.shape, strict=True)):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise InputError(
                f"{self.label}: {key} has shape {list(value.shape)}, but the spaces and the layers around it call "
                f"for [{expected}]. Check that the files are all from one run."
            )
        value = value.detach().to("cpu", torch.float32, copy=True)
        if not value.isfinite().all():
            raise InputError(f"{self.label}: {key} holds NaN or infinity, so training diverged. Use an earlier save.")
        self._used.add(key)
        return value

    def fill[Layer: nn.Module](self, layer: Layer, prefix: str) -> Layer:
        """Give a layer that is already built its float weights."""
        for name, own in layer.state_dict().items():
            if own.is_floating_point():
                own.copy_(self.take(f"{prefix}.{name}", *own.shape))
            else:
                self.skip(f"{prefix}.{name}")  # A batch norm's count of batches.
        return layer

    def linear(self, prefix: str, inputs: int | None, outputs: int | None = None, bias: bool = True) -> nn.Linear:
        weight = self.take(f"{prefix}.weight", outputs, inputs)
        return linear_of(weight, self.take(f"{prefix}.bias", len(weight)) if bias else None)

    def recurrent(self, kind: str, prefix: str, inputs: int | None, bias: bool = True) -> Recurrent:
        """Every layer of an nn.LSTM or nn.GRU."""
        hidden = self.take(f"{prefix}.weight_hh_l0", None, None).size(1)
        rows, layers = _GATES[kind] * hidden, list[dict[str, Tensor]]()
        while f"{prefix}.weight_hh_l{len(layers)}" in self:
            widths: dict[str, tuple[int | None, ...]] = {
                "weight_ih": (hidden if layers else inputs,),
                "weight_hh": (hidden,),
            }
            widths |= {"bias_ih": (), "bias_hh": ()} if bias else {}
            layer = {name: self.take(f"{prefix}.{name}_l{len(layers)}", rows, *widths[name]) for name in widths}
            layers.append({"bias_ih": torch.zeros(rows), "bias_hh": torch.zeros(rows)} | layer)
        core = Recurrent(kind, layers[0]["weight_ih"].size(1), hidden, len(layers))
        for cell, layer in zip(core.cells, layers, strict=True):
            cell.load_state_dict(layer)
        return core

    def skip(self, *names: str) -> None:
        """Account for tensors and submodules that play no part in acting, such as a critic."""
        prefixes = tuple(f"{name}." for name in names)
        self._used.update(key for key in self._saved if key in names or key.startswith(prefixes))

    def skip_copies(self, alias: str, original: str) -> None:
        """Account for the weights of a submodule that was saved under a second name too."""
        for key, value in self._saved.items():
            twin = self._saved.get(original + key.removeprefix(alias)) if key.startswith(f"{alias}.") else None
            if isinstance(value, Tensor) and isinstance(twin, Tensor) and value.equal(twin):
                self._used.add(key)

    def require_all_used(self, advice: str | None = None) -> None:
        unused = [key for key in self._saved if key not in self._used]
        if unused:
            advice = advice or self._advice
            raise InputError(
                f"{self.label} holds weights that its layout has no place for: {listing(unused)}. {advice}"
            )


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.size(1), weight.size(0), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer
