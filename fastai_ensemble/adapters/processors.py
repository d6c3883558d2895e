"""The size and the normalisation that a transformers image processor gives its model."""

import os
import sys
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image
from torch import nn

from ..messages import warn
from .sizing import Sizing
from .spec import UNNORMALISED, Preprocessing

_NO_LIMIT = 1 << 30
_loaded: WeakKeyDictionary[nn.Module, object] = WeakKeyDictionary()


def _sizing_of(processor: Any, family: Sizing) -> Sizing | None:
    size, canvas = (
        {key: value for key, value in dict(getattr(processor, name, None) or {}).items() if value}
        for name in ("size", "pad_size")
    )
    if not getattr(processor, "do_resize", True):
        return None
    if "shortest_edge" in size:
        sizing = Sizing("shorter", (size["shortest_edge"], size.get("longest_edge", _NO_LIMIT)), rounds_shorter=True)
        sizing = replace(sizing, multiple=family.multiple)
    elif "max_width" in size:
        sizing = Sizing("fit", (size["max_width"], size["max_height"]))
    elif "width" in size:
        sizing = Sizing("squish", (size["width"], size["height"]))
    else:
        raise ValueError(f"the processor's `size` is {size}, which tells no rule; pass `processor=` with another")
    mode = "bicubic" if getattr(processor, "resample", None) == Image.Resampling.BICUBIC else "bilinear"
    padded = (canvas["width"], canvas["height"]) if canvas and getattr(processor, "do_pad", False) else None
    return replace(sizing, mode=mode, antialias=family.antialias, canvas=padded)


def read_processor(processor: Any, family: Sizing) -> Preprocessing:
    """What `processor` does to an image. `family` tells what its class does without saying so."""
    if not hasattr(processor, "size") or not hasattr(processor, "do_normalize"):
        raise TypeError(f"`processor` is a {type(processor).__name__}; pass one of transformers' image processors")
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else UNNORMALISED
    # Our white is 1. One that does not rescale was fed either that, or 255 with statistics to match.
    white = 255 * processor.rescale_factor if processor.do_rescale else 255 if np.max(std) > 1 else 1
    return Preprocessing(
        ((np.ravel(mean) / white).tolist(), (np.ravel(std) / white).tolist()), _sizing_of(processor, family)
    )


def checkpoint_processor(model: nn.Module) -> object | None:
    """The image processor that was saved with the checkpoint that `model` came from, if there is one."""
    if model not in _loaded:
        _loaded[model] = _load(getattr(model.config, "name_or_path", ""))
    return _loaded[model]


def _load(name: str) -> object | None:
    transformers = sys.modules.get("transformers")
    if not name or transformers is None:
        return None
    try:
        return transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError, ValueError:
        saved = os.listdir(name) if os.path.isdir(name) else []
        if "config.json" not in saved or "preprocessor_config.json" in saved:
            warn(
                f"the image processor of {name!r} could not be loaded, so the model gets the size and normalisation "
                "that are usual in its family; to be sure of them, pass `processor=`"
            )
        return None
