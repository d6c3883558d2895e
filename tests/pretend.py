"""A GPU's rules with real values: tensors stay in the CPU's memory, and each storage is tagged with a device."""

import inspect
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
# What may mix devices, or uses a second tensor for its shape alone.
MIXES = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "reshape_as", "backward"}
# What the host must wait for: a value, or a size that depends on the values.
WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
WAITS |= {"nonzero", "unique", "bincount", "masked_select"}
PASSED_THROUGH = ("torch", "fasttransform", "fastcore")


def as_device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


def device_of(tensor):
    return getattr(tensor.untyped_storage(), "pretend_device", CPU)


def asking_package():
    """The package whose code made the call at hand."""
    frame = inspect.currentframe()
    while frame.f_globals["__name__"] in (__name__, "fastai.torch_core") or (
        frame.f_globals["__name__"].split(".")[0] in PASSED_THROUGH
    ):
        frame = frame.f_back
    return frame.f_globals["__name__"].split(".")[0], f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class PretendDevices(TorchFunctionMode):
    """Within this, `cuda:N` and `mps` exist. Mixing devices raises as it would, and `syncs` counts the host's waits."""

    def __init__(self):
        super().__init__()
        self.syncs = Counter()
        """By package and line."""

    def syncs_of(self, package):
        return sum(n for (own, _), n in self.syncs.items() if own == package)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "_parse_to":
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            devices = [device_of(tensor) for tensor in tensors]
            if name == "__get__" and (attribute := func.__self__.__name__) in ("device", "is_cpu", "is_cuda", "is_mps"):
                return devices[0] if attribute == "device" else devices[0].type == attribute[3:]
            target, func, args = self._destination(name, func, args, kwargs)
            own = next((device for device in devices if device != CPU), CPU)
            if own != CPU:
                self._check(name, tensors, devices, target)
        result = func(*args, **kwargs)
        if name in ("copy_", "__set__", "__setitem__"):
            return result
        if isinstance(result, Tensor) and tensors and target not in (None, devices[0]):
            with torch._C.DisableTorchFunction():
                is_view = result.untyped_storage() is tensors[0].untyped_storage()
            result = result.clone() if is_view else result
        self._tag(result, target or own)
        return result

    @staticmethod
    def _destination(name, func, args, kwargs):
        """The device that a call asks for, if any, and the call as the CPU can make it."""
        if kwargs.get("device") is not None:
            target = as_device(kwargs["device"])
            kwargs["device"] = target if target.type == "meta" else CPU
            return target, func, args
        if name in ("cpu", "cuda"):
            return as_device(0 if name == "cuda" else CPU), Tensor.cpu, args[:1]
        if name in ("to", "type_as") and len(args) > 1:
            if isinstance(args[1], Tensor):
                return device_of(args[1]), func, args
            if isinstance(args[1], str | int | torch.device):
                return as_device(args[1]), func, (args[0], CPU, *args[2:])
        return None, func, args

    def _check(self, name, tensors, devices, target):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert a {devices[0]} tensor to numpy")
        is_indexing = name in ("__getitem__", "__setitem__")
        is_masked = name == "__getitem__" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
        if name in WAITS or is_masked or (target == CPU and devices[0] != CPU):
            self.syncs[asking_package()] += 1
        if target is not None or name in MIXES or name.startswith("new_"):
            return
        # A lone number may come from the host, and so may the indices into a tensor on a device.
        needed = {
            device for tensor, device in zip(tensors, devices) if device != CPU or (tensor.ndim and not is_indexing)
        }
        if len(needed) > 1 or (is_indexing and devices[0] == CPU):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name}, but found {set(devices)}")

    @staticmethod
    def _tag(result, device):
        with torch._C.DisableTorchFunction():
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor) and device.type in ("cuda", "mps"):
                    if device.type == "mps" and tensor.dtype == torch.float64:
                        raise TypeError("MPS has no float64")
                    tensor.untyped_storage().pretend_device = device
