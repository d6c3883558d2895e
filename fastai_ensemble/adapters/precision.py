"""Keeping boxes in float32 under autocast, where bf16 would round a coordinate to every fourth pixel."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .folding import norms_after


def unnormalised_layers(model: nn.Module) -> list[nn.Module]:
    """The learned layers that no batch norm follows. Whatever works out a box starts from one of these."""
    normalised = norms_after(model)
    return [one for one in model.modules() if isinstance(one, nn.Conv2d | nn.Linear) and one not in normalised]


def _to_float(_: nn.Module, __: object, output: object) -> object:
    return tree_map_only(Tensor, lambda values: values.float() if values.is_floating_point() else values, output)


@contextmanager
def float_outputs(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Within this, `modules` give float32, whatever they compute in."""
    with ExitStack() as hooks:
        for module in dict.fromkeys(modules):
            hooks.enter_context(module.register_forward_hook(_to_float))
        yield
