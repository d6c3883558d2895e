"""Write reference.md from the docstrings, with griffe2md: `python docs/make_reference.py`."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path

import griffe
import griffe2md

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
<!-- Made from the docstrings by `python docs/make_reference.py`. Edit those, and run it again. -->

# Reference

`from fastai_ensemble import *` brings the names on this page, except those shown with a module, and gives every \
`Learner` its `tta_` methods. Scores and mAP lie between 0 and 1, and boxes are `x1, y1, x2, y2` in pixels.

These arguments mean the same wherever they appear: `ax` is the matplotlib axes to draw on, by default those of a new \
figure; `figsize` is a new figure's width and height in inches; and `ncols` is the number of images in a row.
"""
SECTIONS = {
    "Test-time augmentation": "learn.tta_wbf learn.tta_preds learn.tta_find TTAPlan Views SingleView WBFCallback",
    "Detection": "detection_learner DetectionLearner DetectionDataLoaders ResizeShorter",
    "Boxes": "Detections Detections.show DetectionSet DetectionSet.show",
    "Scoring boxes": "MeanAP mean_ap MeanAPResult DetectionReport",
    "Fusion and tuning": "fuse tune_fusion TunedFusion compare_fusion view_budget ViewBudget",
    "Several detectors": "ensemble_wbf ensemble_preds oof_preds",
    "Pictures": "show_before_after show_fusion show_members plot_pr_curves",
    "Segmentation metrics": (
        "seg_metrics seg_scores MacroPrecision MacroRecall MacroF1 MeanDice MeanIoU WeightedPrecision WeightedRecall "
        "WeightedF1 PixelAccuracy SegmentationMetric SegmentationReport"
    ),
    "Masks": "ClassMaskBlock SegmentationLoss learn.tta_masks ensemble_masks MaskSet",
    "The calls of ensemble-boxes": (
        "ensemble_boxes.weighted_boxes_fusion ensemble_boxes.weighted_boxes_fusion_1d "
        "ensemble_boxes.weighted_boxes_fusion_3d ensemble_boxes.non_maximum_weighted ensemble_boxes.nms "
        "ensemble_boxes.soft_nms"
    ),
    "Sample data and old exports": "demo.sample_data demo.tiny_detector demo.tiny_segmenter migration",
}
# Where those are defined that users meet without importing them.
PATHS = {
    "learn.tta_wbf": "learner.patches.tta_wbf",
    "learn.tta_preds": "learner.patches.tta_preds",
    "learn.tta_find": "learner.finder.tta_find",
    "learn.tta_masks": "segmentation.tta.tta_masks",
    "Detections.show": "plotting.boxes.show_detections",
    "DetectionSet.show": "plotting.boxes.show_set",
    "DetectionLearner": "learner.detection.DetectionLearner",
    "MeanAPResult": "detections.evaluation.MeanAPResult",
    "SegmentationMetric": "segmentation.metrics.SegmentationMetric",
    "TTAPlan": "tuning.plan.TTAPlan",
    "TunedFusion": "tuning.search.TunedFusion",
    "ViewBudget": "tuning.budget.ViewBudget",
}
# Members that the package's modules use among themselves.
INTERNAL = {
    *("as_json", "compute", "image_of_each_box", "in_order_of", "offsets", "orient", "origins", "shape", "tiling"),
    *("turned_size", "unorient", "with_catalog", "with_rows", "wrap", "show", "photo", "zoom"),
}
# No signature is wrapped, since that would depend on whether black is installed.
STYLE = {"line_length": 1000, "show_root_full_path": False}


def _as_function(name: str, original: griffe.Object, parameters: list[griffe.Parameter]) -> griffe.Function:
    """`original` under the name that users call it by. Annotations would name aliases that they never see."""
    function = griffe.Function(name, parameters=griffe.Parameters(*map(copy.copy, parameters)))
    for parameter in function.parameters:
        parameter.annotation = None
        if isinstance(parameter.default, griffe.ExprName):  # A constant of ours.
            parameter.default = original.modules_collection[parameter.default.canonical_path].value
    function.docstring = griffe.Docstring(
        original.docstring.value, parent=function, parser="google", parser_options={"warnings": False}
    )
    return function


def entries(package: griffe.Module, name: str) -> Iterator[griffe.Function | str]:
    """The function or class `name`; for a class, then a line for each of its attributes, and its methods."""
    found = package[PATHS.get(name, name)]
    found = found.final_target if found.is_alias else found
    if found.is_function:
        yield _as_function(name, found, list(found.parameters)[name in PATHS :])
        return
    is_made_by_users = found.is_class and name not in {*PATHS, "SegmentationReport"}
    if is_made_by_users and "__init__" in found.all_members:
        yield _as_function(name, found, list(found.all_members["__init__"].parameters)[1:])
    else:
        yield f"### `{name}`\n\n{found.docstring.value}\n"
    if not found.is_class:
        return
    # The methods that all the metrics share stand once, under their base.
    members = found.members if name.startswith(("Macro", "Mean", "Weighted", "Pixel")) else found.all_members
    hidden = INTERNAL - {"show"} if name == "MaskSet" else INTERNAL
    listed = [one for own, one in members.items() if one.docstring and own[0] != "_" and own not in hidden]
    if attributes := [f"- `{one.name}`: {one.docstring.value}\n" for one in listed if one.is_attribute]:
        yield "**Attributes:**\n\n" + "".join(attributes)
    yield from (_as_function(f"{name}.{one.name}", one, list(one.parameters)[1:]) for one in listed if one.is_function)


def load() -> griffe.Module:
    return griffe.load("fastai_ensemble", search_paths=[PAGE.parents[1]], allow_inspection=False)


def _render(entry: griffe.Function | str) -> str:
    if isinstance(entry, str):
        return entry
    is_method = entry.name[0].isupper() and "." in entry.name
    return griffe2md.render_object_docs(entry, STYLE | {"heading_level": 3 + is_method}, format_md=True)


def reference() -> str:
    package, links = load(), [f"[{title}](#{re.sub(r'\W+', '-', title.lower())})" for title in SECTIONS]
    parts = [INTRODUCTION, " · ".join(links) + "\n"]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *(_render(entry) for name in names.split() for entry in entries(package, name))]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
