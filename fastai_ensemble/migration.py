"""Opens a learner that was exported under another Python or an older fastai.

After `from fastai_ensemble import migration`, call `load_learner(file, pickle_module=migration)`, and export it anew.

fastai's exports hold some functions as bytecode, which crashes any other Python, and older ones hold plum's private
objects too. Here no stored bytecode is run: each function and class is found by its name among those installed.
"""

import pickle
from collections.abc import Callable, Iterator
from functools import reduce
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

from cloudpickle import cloudpickle

__all__ = ["Unpickler"]


class _StoredCode(NamedTuple):
    qualname: str
    freevars: tuple[str, ...]


class _PlumPart(list):
    """Takes the place of one of plum's signatures, methods or resolvers, and keeps its attributes."""


class _PlumFunction(list):
    """Becomes the `(method, precedence)` pairs in which fasttransform now stores a transform's `encodes`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        for method, signature, precedence in state["_resolved"] + state["_pending"]:
            self.append((method, precedence if signature is None else signature.precedence))


def _stored_code(*fields: Any) -> _StoredCode:
    """Takes the arguments of `CodeType`, which have had this order since Python 3.11."""
    return _StoredCode(qualname=fields[12], freevars=fields[16])


def _builtin_type(name: str) -> object:
    return _stored_code if name == "CodeType" else cloudpickle._builtin_type(name)


def _installed(module: str, qualname: str) -> Any:
    try:
        found = reduce(getattr, qualname.split("."), import_module(module))
    except ImportError, AttributeError:
        return None
    return getattr(found, "__func__", found)


def _installed_class(metaclass: type, name: str, bases: object, namespace: dict[str, str], *_: object) -> type:
    found = _installed(namespace.get("__module__", "__main__"), name)
    if not isinstance(found, type):
        raise RuntimeError(f"the export needs your class `{name}`; define it again before `load_learner`")
    return found


def _nested_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_in(constant)


def _lost(qualname: str) -> Callable[..., NoReturn]:
    """Most such functions label the training data, and are never called again."""

    def lost(*args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            f"the export needs your function `{qualname}`; define it again before `load_learner`. A lambda has no "
            "name to find it by: build the loaders anew, and assign them to `learn.dls`"
        )

    return lost


class Unpickler(pickle.Unpickler):
    """What `torch.load` takes from a `pickle_module`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._closures: set[Callable] = set()

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("plum."):
            return _PlumFunction if name == "Function" else _PlumPart
        replaced = {
            "_builtin_type": _builtin_type,
            "_make_function": self._find_function,
            "_function_setstate": self._fill_closure,
            "_make_skeleton_class": _installed_class,
            "_class_setstate": lambda installed, state: installed,
        }
        if module == cloudpickle.__name__ and name in replaced:
            return replaced[name]
        return super().find_class(module, name)

    def _find_function(
        self, code: _StoredCode, scope: dict[str, str], name: object, defaults: object, cells: tuple[CellType] | None
    ) -> Callable:
        outer_name, is_nested, _ = code.qualname.partition(".<locals>.")
        outer = _installed(scope.get("__name__", "__main__"), outer_name)
        if not is_nested:
            return outer if callable(outer) else _lost(code.qualname)
        nested = _nested_in(outer.__code__) if isinstance(outer, FunctionType) else ()
        matches = [one for one in nested if (one.co_qualname, one.co_freevars) == code]
        if len(matches) != 1:
            return _lost(code.qualname)
        self._closures.add(closure := FunctionType(matches[0], outer.__globals__, closure=cells))
        return closure

    def _fill_closure(self, function: Callable, state: tuple[dict, dict]) -> None:
        """A closure gets back the values that it held. Installed functions and their modules stay as they are."""
        if function in self._closures:
            cloudpickle._function_setstate(function, (state[0], state[1] | {"__globals__": {}}))
