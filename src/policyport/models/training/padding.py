"""Pads a batch's sequences to one length, so that a recurrent model can take them as [S, L, ...]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from policyport.contract.errors import InputError
from policyport.models.step.views import View
from policyport.models.training.trajectory import cut

_IDS = ("eps_id", "agent_index", "unroll_id")


def concatenate(fragments: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One batch from the fragments of any episodes."""
    columns = {name: [fragment[name] for fragment in fragments] for name in fragments[0]}
    return {
        name: torch.cat(parts) if torch.is_tensor(parts[0]) else [row for part in parts for row in part]
        for name, parts in columns.items()
    }


def pad_sequences(
    batch: Mapping[str, Any], max_seq_len: int, views: Mapping[str, View] | None = None
) -> dict[str, Any]:
    """Right-pad each feature column with zeros to [S * L, ...]. Each `state_in_i` keeps one row per sequence.

    L is the longest sequence, or `max_seq_len` if `views` give `state_in_0` a range of steps. A batch without
    state, or one that is already padded, comes back as it is. Models do not skip the padding: mask it in the
    loss, with `sequence_mask`.
    """
    if "state_in_0" not in batch and "state_out_0" not in batch:
        return dict(batch)
    if max_seq_len < 1:
        raise InputError(f"max_seq_len is {max_seq_len}. Use 1 or more.")
    rows = max(len(column) for name, column in batch.items() if name != "seq_lens")
    lengths = torch.as_tensor(batch["seq_lens"]) if "seq_lens" in batch else _lengths(batch, rows, max_seq_len)
    steps, longest = int(lengths.sum()), int(lengths.max())
    if rows > steps and rows % len(lengths) == 0 and rows // len(lengths) >= longest:
        return dict(batch)
    has_window = views is not None and "state_in_0" in views and isinstance(views["state_in_0"].shift, str)
    if has_window and longest > max_seq_len:
        raise InputError(f"A sequence of {longest} steps is over max_seq_len, {max_seq_len}. Raise it, or cut them.")
    real = sequence_mask(lengths, max_seq_len if has_window else longest).flatten()

    padded: dict[str, Any] = {"seq_lens": lengths}
    for name, column in batch.items():
        if name == "seq_lens":
            continue
        if len(column) not in (steps, len(lengths)):
            raise InputError(
                f"{name} has {len(column)} rows, in a batch of {steps} steps and {len(lengths)} sequences. "
                "Give it a row for each step, or for each sequence."
            )
        repeats = views is not None and name in views and views[name].batch_repeat_value > 1
        if name.startswith("state_in_") or repeats:
            padded[name] = column[lengths.cumsum(0) - lengths] if len(column) == steps else column
        else:
            padded[name] = column if name.startswith("state_out_") or len(column) != steps else _spread(column, real)
    return padded


def sequence_mask(seq_lens: Tensor, length: int) -> Tensor:
    """[S, length], true at the steps that are not padding."""
    return torch.arange(length, device=seq_lens.device) < seq_lens[:, None]


def _lengths(batch: Mapping[str, Any], rows: int, max_seq_len: int) -> Tensor:
    ids = torch.stack([torch.as_tensor(batch.get(name, torch.zeros(rows))).long().cpu() for name in _IDS], 1)
    _, runs = torch.unique_consecutive(ids, dim=0, return_counts=True)
    return torch.tensor([length for run in runs.tolist() for length in cut(run, max_seq_len)])


def _spread(column: Any, real: Tensor) -> Any:
    if isinstance(column, list):
        rows = iter(column)
        return [next(rows) if is_real else None for is_real in real.tolist()]
    column = torch.as_tensor(column)
    padded = column.new_zeros(len(real), *column.shape[1:])
    padded[real] = column
    return padded
