"""The three parts of a step of torch's Muon."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

_muon: Any = importlib.import_module("torch.optim._muon")
_OPTIONS = "lr weight_decay momentum nesterov ns_coefficients ns_steps eps adjust_lr_fn has_complex"


def around_step(around: Callable[..., None]) -> None:
    _muon._single_tensor_muon = partial(around, _muon._single_tensor_muon)


def is_known(options: Mapping[str, object]) -> bool:
    """A later torch may have an option that these parts would ignore."""
    return options.keys() == {*_OPTIONS.split()} and not options["has_complex"]


def direction(gradient: Tensor, buffer: Tensor, options: Mapping[str, Any]) -> Tensor:
    momentum = options["momentum"]
    buffer.lerp_(gradient, 1 - momentum)
    return gradient.lerp(buffer, momentum) if options["nesterov"] else buffer


def orthogonalised(matrix: Tensor, options: Mapping[str, object]) -> Tensor:
    settings = (options[name] for name in ("ns_coefficients", "ns_steps", "eps"))
    result: Tensor = _muon._zeropower_via_newtonschulz(matrix, *settings)
    return result


def apply(parameter: Tensor, update: Tensor, options: Mapping[str, object]) -> None:
    rate = _muon._to_scalar(options["lr"])
    parameter.mul_(1 - rate * options["weight_decay"])
    parameter.add_(update, alpha=-_muon._adjust_lr(rate, options["adjust_lr_fn"], parameter.shape))
