"""Folding a batch norm into the convolution before it, in a way that is right whatever the model does with either.

Which layer feeds which is only guessed, from their order. So a folded convolution returns a `Folded`, which gives
its norm the finished result, and is the plain convolution's output to any other code.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils._pytree import tree_map_only

_TRIAL_VALUES = [[-1e3, -1.0], [0.0, 0.5], [3.0, 1e3]]


def _is_norm_of(module: nn.Module, width: int) -> bool:
    statistics = getattr(module, "running_mean", None), getattr(module, "running_var", None)
    return all(isinstance(one, Tensor) and one.shape == (width,) for one in statistics)


def norms_after(model: nn.Module) -> dict[nn.Module, nn.Module]:
    """Each convolution that is declared just before a batch norm of its width, with that norm."""
    pairs = pairwise(model.modules())
    return {conv: norm for conv, norm in pairs if isinstance(conv, nn.Conv2d) and _is_norm_of(norm, conv.out_channels)}


def activation_of(norm: nn.Module) -> Callable[[Tensor], Tensor]:
    """timm's norms end in their own activation."""
    return getattr(norm, "act", None) or (lambda values: values)


def folded_weights(conv: nn.Conv2d, norm: Any) -> tuple[Tensor, Tensor] | None:
    """The weight and bias that do the work of both, if `norm` is seen to compute a batch norm from fixed statistics.

    It is tried, and not told by its class, since each library has a frozen one of its own.
    """
    mean, variance, eps = norm.running_mean, norm.running_var, getattr(norm, "eps", 1e-5)
    scale, shift = getattr(norm, "weight", None), getattr(norm, "bias", None)
    trial = torch.tensor(_TRIAL_VALUES).to(variance).repeat(1, len(variance), 1, 1)
    try:
        expected = activation_of(norm)(F.batch_norm(trial, mean, variance, scale, shift, eps=eps))
        if not torch.allclose(type(norm).forward(norm, trial), expected, 1e-5, 1e-5):
            return None
    except TypeError, ValueError, RuntimeError:  # It takes more arguments, or other shapes.
        return None
    weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, mean, variance, eps, scale, shift)
    return weight.detach(), bias.detach()


class Folded(Tensor):
    """The output of a convolution, of which only what `norm` makes of it has been computed."""

    norm: nn.Module
    normalised: Tensor | None
    """Until the norm takes it, or other code has had the output and may have changed it."""
    compute: Callable[[], Tensor]
    computed: Tensor | None

    @staticmethod
    def __new__(cls, norm: nn.Module, normalised: Tensor, compute: Callable[[], Tensor]) -> Folded:
        self: Any = Tensor._make_wrapper_subclass(
            cls, normalised.shape, dtype=normalised.dtype, device=normalised.device
        )
        self.norm, self.normalised, self.compute, self.computed = norm, normalised, compute, None
        return self

    def plain(self) -> Tensor:
        if self.computed is None:
            self.computed, self.normalised = self.compute(), None
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        args, kwargs = tree_map_only(cls, cls.plain, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
