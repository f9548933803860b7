"""Fourier transforms as products with a constant matrix, since a device has no complex numbers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedmq_aggregator.graphs.complex_pair import ComplexPair
from fedmq_aggregator.graphs.errors import ExportError

MAX_LENGTH = 4096  # up to here, float32 holds the product of two indices exactly


def _waves(length: int, rows: int, columns: int, scale: float, *, inverse: bool) -> ComplexPair:
    """A corner of the transform's matrix. A device looks a large one up in a table of one turn."""
    if length > MAX_LENGTH:
        raise ExportError(f"it takes a Fourier transform of over {MAX_LENGTH:,} points")
    products = torch.arange(rows).float()[:, None] * torch.arange(columns).float()
    places = (products - length * (products / length).floor()).long().flatten()
    turn = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    turn = scale * turn.round(12)  # exact zeros, or the phase of a real bin could flip
    tables = (torch.from_numpy(part.astype(np.float32)) for part in (turn.real, turn.imag))
    return ComplexPair(*(table.index_select(0, places).view(rows, columns) for table in tables))


def _transform(
    kind: str, input: Any, n: int | None = None, dim: int = -1, norm: str | None = None
) -> Any:
    """`torch.fft.fft`, `rfft`, `ifft` or `irfft`, as `kind` says."""
    inverse, signal = kind.startswith("i"), input.movedim(dim, -1)
    length = n or (2 * (signal.shape[-1] - 1) if kind == "irfft" else signal.shape[-1])
    half = length // 2 + 1
    signal = signal[..., : half if kind == "irfft" else length]
    rows, columns = signal.shape[-1], half if kind == "rfft" else length
    power = {"backward": float(inverse), "ortho": 0.5, "forward": float(not inverse)}
    waves = _waves(length, rows, columns, length ** -power[norm or "backward"], inverse=inverse)
    if kind == "irfft":  # most bins stand for their mirror image too
        counts = torch.tensor([1.0 if 2 * row % length == 0 else 2.0 for row in range(rows)])
        return ((signal * counts) @ waves).real.movedim(-1, dim)
    return (signal @ waves).movedim(-1, dim)


def _transform_axes(
    kind: str,
    usual_axes: Sequence[int] | None,
    input: Any,
    s: Sequence[int] | None = None,
    dim: Sequence[int] | None = None,
    norm: str | None = None,
) -> Any:
    """The same along several axes, of which only the last has a half spectrum."""
    axes = dim or usual_axes or range(-len(s or input.shape), 0)
    kinds = [kind.replace("r", "")] * (len(axes) - 1) + [kind]
    lengths: Sequence[int | None] = [None] * len(axes) if s is None else s
    steps = list(zip(kinds, lengths, axes, strict=True))
    for step_kind, length, axis in steps if kind == "irfft" else reversed(steps):
        input = _transform(step_kind, input, length, axis, norm)
    return input


def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window:
        raise ExportError("it calls stft with align_to_window")
    if center:
        input = pad(input.unsqueeze(-2), [n_fft // 2] * 2, pad_mode).squeeze(-2)
    if window is None:
        window = torch.ones(win_length or n_fft)
    spare = n_fft - len(window)
    window = pad(window, [spare // 2, math.ceil(spare / 2)])
    starts = torch.arange(0, input.shape[-1] - n_fft + 1, hop_length or n_fft // 4)
    places = starts[:, None] + torch.arange(n_fft)
    frames = input.index_select(-1, places.flatten()).unflatten(-1, places.shape)
    kind = "fft" if onesided is False else "rfft"
    spectra = _transform(kind, frames * window, norm="ortho" if normalized else None).mT
    return spectra if return_complex else spectra.view_as_real()


def _replacements() -> dict[Any, Callable[..., Any]]:
    found: dict[Any, Callable[..., Any]] = {
        torch.stft: _stft,
        Tensor.stft: _stft,
        torch.complex: ComplexPair,
        torch.view_as_complex: lambda pairs: ComplexPair(*pairs.unbind(-1)),
    }
    for kind in "fft", "rfft", "ifft", "irfft":
        found[getattr(torch.fft, kind)] = partial(_transform, kind)
        found[getattr(torch.fft, f"{kind}2")] = partial(_transform_axes, kind, (-2, -1))
        found[getattr(torch.fft, f"{kind}n")] = partial(_transform_axes, kind, None)
    return found


WITHOUT_COMPLEX = _replacements()
"""For each of PyTorch's functions that gives a complex tensor, one that gives a pair."""
