"""Rounds a matrix to a symmetric integer grid, losing as little of its output as it can."""

import torch
from torch import Tensor

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8)
_BLOCK = 128
_SPAN = 4096  # errors move within this many columns, which bounds the memory and the time
_DAMPING = 0.1  # large, since the calibration text is short


def round_weights(
    weight: Tensor, inputs: Tensor, bits: int, group: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The matrix on its grid, and the scales in `dtype`. `inputs` has a row for each token."""
    width, highest = group or weight.shape[1], 2 ** (bits - 1) - 1
    scale = _choose_scales(weight, inputs.square().mean(0), width, highest, dtype)
    steps = scale.float().repeat_interleave(width, dim=1)
    if bits >= 8:
        return _nearest(weight, steps, highest), scale
    spans = (torch.split(each, _SPAN, dim=1) for each in (weight, inputs, steps))
    rounded = [_with_feedback(w, x, s, highest) for w, x, s in zip(*spans, strict=True)]
    return torch.cat(rounded, dim=1), scale


def _nearest(weight: Tensor, steps: Tensor, highest: int) -> Tensor:
    return (weight / steps).round_().clamp_(-highest - 1, highest).mul_(steps)


def _choose_scales(
    weight: Tensor, importance: Tensor, width: int, highest: int, dtype: torch.dtype
) -> Tensor:
    """Clipping a group's largest weight gives the rest a finer grid, which is often worth it."""
    groups, importance = weight.reshape(len(weight), -1, width), importance.reshape(-1, width)
    widest = groups.abs().amax(-1, keepdim=True) / (highest + 0.5)
    best, least = widest, torch.full_like(widest, torch.inf)
    for shrink in _SHRINKS:
        scale = (widest * shrink).clamp_(min=torch.finfo(dtype).tiny).to(dtype).float()
        errors = _nearest(groups, scale, highest).sub_(groups).square_().mul_(importance)
        error = errors.sum(-1, keepdim=True)
        best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return best.squeeze(-1).to(dtype)


def _with_feedback(weight: Tensor, inputs: Tensor, steps: Tensor, highest: int) -> Tensor:
    """GPTQ: columns that are not yet rounded make up for the error of those that are."""
    hessian = inputs.T @ inputs
    order = hessian.diagonal().argsort(descending=True)  # the columns that matter most go first
    hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-12)
    # The inverse's upper Cholesky factor, found by factoring in the reverse order.
    reverse = order.flip(0)
    lower, failed = torch.linalg.cholesky_ex(hessian[reverse][:, reverse])
    if failed:  # the activations are not finite, which the fidelity meter will report
        return _nearest(weight, steps, highest)
    identity = torch.eye(len(order), out=hessian)
    spread = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
    columns, steps = weight.T[order], steps.T[order]
    for start in range(0, len(order), _BLOCK):
        end = min(start + _BLOCK, len(order))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            rounded = _nearest(columns[i], steps[i], highest)
            errors[i - start] = (columns[i] - rounded) / spread[i, i]
            columns[i] = rounded
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], errors[i - start], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return columns[order.argsort()].T.contiguous()
