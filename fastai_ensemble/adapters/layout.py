"""Where tensors may be channels-last: inside the blocks of known libraries, and never in a user's own code.

Such code may count on the usual layout without saying so, as by writing to a reshaped tensor.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "fastai", "effdet", "ultralytics"}


def _is_a_librarys(code: object) -> bool:
    return str(getattr(code.func if isinstance(code, partial) else code, "__module__", "")).split(".")[0] in _LIBRARIES


def _has_hooks(module: nn.Module) -> bool:
    return not all(map(_is_a_librarys, [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]))


def library_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that hold several convolutions, and run no code but that of known libraries."""
    blocks: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> tuple[bool, int]:
        """Whether it is all a library's, hooks and all, and its number of convolutions."""
        children = [visit(child) for child in module.children()]
        functions = [one for one in vars(module).values() if isinstance(one, FunctionType | MethodType | partial)]
        is_known = all(map(_is_a_librarys, [type(module), *functions])) and all(known for known, _ in children)
        n_convs = isinstance(module, nn.Conv2d) + sum(n for _, n in children)
        if is_known and n_convs > 1:
            blocks[module] = None
        return is_known and not _has_hooks(module), n_convs

    visit(model)
    # A model that is channels-last by its user's choice stays so throughout.
    return list(blocks) if all(one.is_contiguous() for one in model.parameters() if one.ndim == 4) else []


def _is_channels_last(values: object) -> bool:
    is_image = type(values) is Tensor and values.ndim == 4 and not values.is_contiguous()
    return is_image and values.is_contiguous(memory_format=torch.channels_last)  # type: ignore[attr-defined]


class Layout:
    """That of the convolutions which run now: channels last within one of `blocks`."""

    def __init__(self, blocks: list[nn.Module]) -> None:
        self.blocks, self.current = blocks, torch.preserve_format

    def run_block(self, forward: Callable[[], object]) -> object:
        """The output of one of the blocks, in the usual layout unless it goes to another."""
        if self.current == torch.channels_last:
            return forward()
        self.current = torch.channels_last
        try:
            output = forward()
        finally:
            self.current = torch.preserve_format
        if not any(map(_is_channels_last, tree_leaves(output))):
            return output
        return tree_map_only(Tensor, lambda own: own.contiguous() if _is_channels_last(own) else own, output)
