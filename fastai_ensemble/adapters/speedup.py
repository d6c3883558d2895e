"""Cheaper forward passes with the same results: folded batch norms, channels last, and oneDNN for large products.

No weight of the model is changed. Its layers get another `forward` for the length of one call.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet, ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .folding import Folded, activation_of, folded_weights, norms_after
from .layout import Layout, library_blocks

Forward = Callable[[Tensor], Tensor]

_WEIGHTS_PER_PIXEL = 40
"""Preparing this many weights takes a CPU as long as it then saves on one pixel of input."""
_LEAST_PIXELS = 50_000
_GPU_SPEED = 50
"""A GPU saves so much less time on a pixel, and the set-up is no shorter."""
_LEAST_PRODUCT = 2**25
"""The multiplications from which a linear layer is worth oneDNN's set-up."""
_ABOUT_LAYOUT = re.compile("view size is not compatible|contiguous")
_runs_plainly: WeakSet[nn.Module] = WeakSet()
"""The models whose own code turned out to need its tensors just as they are."""


def _is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `module` does just what torch's `kind` does, in float32."""
    methods = [name for name in ("forward", "_conv_forward") if hasattr(kind, name)]
    return (
        isinstance(module, kind)
        and all(getattr(type(module), name) is getattr(kind, name) for name in methods)
        and not module._forward_pre_hooks  # These may make its weight.
        and type(module.weight) in (Tensor, nn.Parameter)
        and module.weight.dtype == torch.float32
    )


def _is_left_alone(module: nn.Module) -> bool:
    """Whether it is compiled, replicated, or has been given another `forward` already."""
    is_compiled = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return is_compiled or "forward" in vars(module) or isinstance(module, nn.DataParallel)


def _linear(layer: nn.Linear, features: Tensor) -> Tensor:
    """As a 1×1 convolution, which goes to oneDNN. MKL's product runs at half that speed on AMD's processors."""
    if features.numel() * layer.out_features < _LEAST_PRODUCT or features.ndim < 2 or features.is_nested:
        return F.linear(features, layer.weight, layer.bias)
    image = features.reshape(1, -1, 1, features.shape[-1]).permute(0, 3, 1, 2)
    product = F.conv2d(image, layer.weight[..., None, None], layer.bias)
    return product.permute(0, 2, 3, 1).reshape(*features.shape[:-1], -1).contiguous()


def _take_folded(norm: nn.Module, features: Tensor) -> Tensor:
    if not isinstance(features, Folded) or features.norm is not norm or features.normalised is None:
        return type(norm).forward(norm, features)
    normalised, features.normalised = features.normalised, None
    return activation_of(norm)(normalised)


def _version(values: Tensor) -> int | None:
    return None if values.is_inference() else values._version


def _working_type(values: Tensor) -> torch.dtype:
    device = values.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype


class _FastConv:
    """A convolution with its weights in the form that runs fastest, which is made when they are first used."""

    def __init__(self, conv: nn.Conv2d, norm: nn.Module | None, layout: Layout) -> None:
        self.conv, self.norm, self.layout = conv, norm, layout
        self.weights: tuple[Tensor, Tensor | None] | None = None
        self.made_for: list[object] = []
        self.originals: list[Tensor] = []
        """Held so that their addresses are not used again."""
        self.outputs: list[ref[Folded]] = []
        self.has_failed = False

    def went_well(self) -> bool:
        """Whether the model got every value that it asked for since this was last called, and kept no `Folded`."""
        outputs, self.outputs = self.outputs, []
        return not self.has_failed and all(output() is None for output in outputs)

    def _current_weights(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Made anew if the model has changed or swapped its own in mid-run."""
        of_norm = [] if self.norm is None else [*self.norm._parameters.values(), *self.norm._buffers.values()]
        originals = [one for one in (self.conv.weight, self.conv.bias, *of_norm) if one is not None]
        dtype, layout = _working_type(self.conv.weight), self.layout.current
        made_for: list[object] = [dtype, layout, *((one.data_ptr(), _version(one)) for one in originals)]
        if self.weights is None or made_for != self.made_for:
            with torch.autocast(images.device.type, enabled=False):
                folded = None if self.norm is None else folded_weights(self.conv, self.norm)
            self.norm, (weight, bias) = self.norm if folded else None, folded or (self.conv.weight, self.conv.bias)
            self.weights = weight.to(dtype, memory_format=layout), bias  # The output takes the weight's layout.
            self.made_for, self.originals = made_for, [one.detach() for one in originals]
        return self.weights

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            return nn.Conv2d.forward(self.conv, images)
        output = self.conv._conv_forward(images, *self._current_weights(images))
        if self.norm is None:
            return output
        folded = Folded(self.norm, output, partial(self._unfolded, images, _version(images)))
        self.outputs.append(ref(folded))
        return folded

    def _unfolded(self, images: Tensor, version: int | None) -> Tensor:
        """Something other than the norm uses the output, so the two stay apart from now on."""
        self.has_failed |= version is None or version != _version(images)  # Its input may have been overwritten.
        self.norm = self.weights = None
        return nn.Conv2d.forward(self.conv, images)


def _fast_layers(model: nn.Module, layout: Layout, uses_mkl: bool) -> dict[nn.Module, Forward]:
    layers: dict[nn.Module, Forward] = {}
    norms = norms_after(model)
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and _is_plain(module, nn.Conv2d):
            norm = norms.get(module)
            if norm and not (norm.training or module._forward_hooks or norm._forward_pre_hooks or norm._forward_hooks):
                layers[module], layers[norm] = _FastConv(module, norm, layout), partial(_take_folded, norm)
            else:
                layers[module] = _FastConv(module, None, layout)
        elif isinstance(module, nn.Linear) and _is_plain(module, nn.Linear) and uses_mkl:
            layers[module] = partial(_linear, module)
    return layers


@contextmanager
def _replaced(layers: dict[nn.Module, Forward], layout: Layout) -> Iterator[None]:
    """Within this, and for this thread alone, `layers` run their fast form on a plain tensor, in that `layout`."""
    owner = threading.get_ident()

    def forward(module: nn.Module, *args: Any, **kwargs: object) -> object:
        own = partial(type(module).forward, module, *args, **kwargs)
        if threading.get_ident() != owner:
            return own()
        if module not in layers:
            return layout.run_block(own)
        return layers[module](*args) if len(args) == 1 and not kwargs and type(args[0]) in (Tensor, Folded) else own()

    modules = [*layers, *layout.blocks]
    try:
        for module in modules:
            vars(module)["forward"] = partial(forward, module)
        yield
    finally:
        for module in modules:
            vars(module).pop("forward", None)


class Speedup:
    """Makes the passes of one run cheaper. It holds copies of the weights, so it must not outlive the run."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._prepared: tuple[dict[nn.Module, Forward], Layout] | None = None

    @cached_property
    def _n_weights(self) -> int:
        return sum(one.numel() for one in self.model.parameters() if one.ndim == 4)

    def _pays(self, n_pixels: float, is_on_cpu: bool) -> bool:
        n_pixels /= 1 if is_on_cpu else _GPU_SPEED
        return n_pixels >= _LEAST_PIXELS and n_pixels * _WEIGHTS_PER_PIXEL >= self._n_weights

    def _prepare(self, images: Tensor) -> tuple[dict[nn.Module, Forward], Layout]:
        if any(map(_is_left_alone, self.model.modules())):
            return {}, Layout([])
        is_float32 = _working_type(images) == torch.float32
        # A GPU is sure to gain by channels last only in 16 bits.
        layout = Layout(library_blocks(self.model) if images.is_cpu or not is_float32 else [])
        return _fast_layers(self.model, layout, images.is_cpu and is_float32), layout

    def call[Output](
        self, forward: Callable[[Tensor], Output], images: Tensor, n_pixels: float, remake: Callable[[], Tensor]
    ) -> Output:
        """`forward(images)`, made cheaper if a run of about `n_pixels` earns the set-up back.

        `remake` gives the images anew for a second try, since a model may change them.
        """
        if self.model in _runs_plainly or (self._prepared is None and not self._pays(n_pixels, images.is_cpu)):
            return forward(images)
        layers, layout = self._prepared = self._prepared or self._prepare(images)
        try:
            with _replaced(layers, layout):
                output = forward(images)
            if all(one.went_well() for one in layers.values() if isinstance(one, _FastConv)):
                return output
        except (RuntimeError, ValueError) as error:
            if not _ABOUT_LAYOUT.search(str(error)):
                raise
        _runs_plainly.add(self.model)
        return forward(remake())
