"""docs/reference.md is whole, and is what the docstrings say now."""

import re
import runpy
from pathlib import Path

import griffe

import fastai_ensemble
from fastai_ensemble import demo, ensemble_boxes

MAKER = runpy.run_path(str(Path(__file__).parents[1] / "docs/make_reference.py"))
NAMES = [name for names in MAKER["SECTIONS"].values() for name in names.split()]


def test_the_reference_is_not_stale():
    assert MAKER["PAGE"].read_text(encoding="utf-8") == MAKER["reference"](), "run `python docs/make_reference.py`"


def test_it_has_every_public_name():
    of_modules = [
        f"{module.__name__.split('.')[1]}.{name}" for module in (demo, ensemble_boxes) for name in module.__all__
    ]
    methods = [f"learn.{name}" for name in dir(fastai_ensemble.learner.DetectionLearner) if name.startswith("tta_")]
    assert {*fastai_ensemble.__all__, *of_modules, *methods} - set(NAMES) == set()


def test_every_argument_is_explained():
    """By an entry of its own, by name in the text, or by a pointer to a function that has it."""
    package = MAKER["load"]()
    entries = [entry for name in NAMES for entry in MAKER["entries"](package, name)]
    functions = {entry.name: entry for entry in entries if isinstance(entry, griffe.Function)}

    def explained(function):
        return set(re.findall(r"(?<=`)\w+|(?<=^    )\w+(?=:)", function.docstring.value, re.MULTILINE))

    missing = {}
    for name, function in functions.items():
        known = explained(function)
        known = known.union(*(explained(one) for other, one in functions.items() if other.split(".")[-1] in known))
        if names := {one.name for one in function.parameters} - known - {"ax", "figsize", "ncols", "args", "kwargs"}:
            missing[name] = names
    assert missing == {}
