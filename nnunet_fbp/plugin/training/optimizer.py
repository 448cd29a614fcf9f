"""An optimiser for short runs: Muon (Jordan et al. 2024) on the inner convolutions, and AdamW on the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315  # Five rounds of this polynomial take singular values to about 1.
_ROUNDS = 5
_ADAM_RMS = 0.2  # the usual size of AdamW's step, which is matched so that both share one learning rate


class Muon(torch.optim.AdamW):
    """torch's own Muon takes only matrices, and nnU-Net's checkpoints hold only one optimiser."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float, precision: torch.dtype) -> None:
        groups: dict[bool, list[Tensor]] = {False: [], True: []}
        for values in parameters:
            # The first layer, the heads and the norms map few numbers, and gain nothing from it.
            groups[values.ndim > 2 and values.shape[1] >= 4 and values.shape[2:].numel() > 1].append(values)
        settings: list[dict[str, Any]] = [{"params": groups[False], "weight_decay": 0}, {"params": groups[True]}]
        super().__init__(settings, lr, weight_decay=weight_decay)
        self._precision = precision

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Step the convolutions and drop their gradients, which leaves AdamW the rest."""
        group = self.param_groups[1]
        for weights in (weights for weights in group["params"] if weights.grad is not None):
            # AdamW's loading of a checkpoint expects every state to count its steps.
            state = self.state[weights] = self.state[weights] or {"step": 0, "momentum": torch.zeros_like(weights)}
            ahead = weights.grad.lerp_(state["momentum"].lerp_(weights.grad, 1 - _MOMENTUM), _MOMENTUM).movedim(1, -1)
            direction = orthogonalised(ahead.flatten(1).to(self._precision))
            size = group["lr"] * _ADAM_RMS * max(direction.shape) ** 0.5
            weights.mul_(1 - group["lr"] * group["weight_decay"])
            weights.sub_(direction.reshape(ahead.shape).movedim(-1, 1), alpha=size)
            weights.grad = None
        return super().step(closure)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values near 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
