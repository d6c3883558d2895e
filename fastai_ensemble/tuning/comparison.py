"""Each source alone and each fusion method in one table, with an interval on every gain."""

import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from ..detections import DetectionSet
from ..detections.alignment import source_names
from ..detections.evaluation import IouType
from ..fusion import METHODS, FuseOptions, fuse
from .scoring import Scorer, as_sources


def _timed_fusion(sources: list[DetectionSet], params: FuseOptions) -> tuple[DetectionSet, float]:
    fuse([source[:1] for source in sources], **params)  # Loading the kernels is no part of the time.
    start = time.perf_counter()
    fused = fuse(sources, **params)
    return fused, 1e3 * (time.perf_counter() - start)


def compare_fusion(
    sources: Iterable[DetectionSet],
    targs: DetectionSet,
    names: Sequence[object] | None = None,
    methods: Iterable[str] | Mapping[str, FuseOptions] = tuple(METHODS),
    baseline: int | None = None,
    n_resamples: int = 300,
    seed: int = 0,
    max_dets: int | None = None,
    iou_type: IouType = "bbox",
) -> pd.DataFrame:
    """A table of each source alone and each fusion: mAP, AP50, AP75, the gain in mAP, and the milliseconds to fuse.

    `gain_low` and `gain_high` bound a 95% paired bootstrap interval over the images. If it holds 0, the gain may be
    noise. Each resample counts a random half of the images twice and the rest not at all.

    Args:
        sources: A set of predictions for each view or model.
        targs: The truth for the same images.
        names: The sources' names, by default the views that made them.
        methods: Names of methods, or a dict from a row's name to arguments of `fuse`: `{'tuned': best.params}`.
        baseline: The source that gains are measured from. By default, the best.
        n_resamples: The number of resamples behind the interval.
        seed: The seed of those.
        max_dets: As in `mean_ap`.
        iou_type: `'segm'` scores the masks.
    """
    listed = as_sources(sources, targs)
    scorer, rng = Scorer(targs, max_dets=max_dets, iou_type=iou_type), np.random.default_rng(seed)
    if baseline is not None and baseline not in range(len(listed)):
        raise ValueError(f"`baseline` is {baseline!r}; pass the position of one of the {len(listed)} sources")
    if not 20 <= n_resamples <= 100_000:
        raise ValueError(f"`n_resamples` is {n_resamples}; pass from 20 to 100,000")
    if not isinstance(methods, Mapping):
        methods = {
            method: FuseOptions(method=method) for method in ([methods] if isinstance(methods, str) else methods)
        }
    row_names = [*source_names(names, [source.view for source in listed]), *methods]
    runs = [*((source, np.nan) for source in listed), *(_timed_fusion(listed, params) for params in methods.values())]

    halves = [rng.permutation(len(targs))[: len(targs) // 2] for _ in range(n_resamples)]
    resampled = np.array([scorer.on_subsets(preds, halves)[:, 0] for preds, _ in runs])
    results = [scorer.truth.summarize(scorer.truth.match(preds)) for preds, _ in runs]
    table = pd.DataFrame([(one.map, one.ap50, one.ap75) for one in results], row_names, ["mAP", "AP50", "AP75"])
    reference = int(table["mAP"].iloc[: len(listed)].argmax()) if baseline is None else baseline
    table["gain"] = table["mAP"] - table["mAP"].iloc[reference]
    # Half the images hold fewer rare classes, which shifts their mAP, so only the spread is taken from them.
    gains = pd.DataFrame(resampled - resampled[reference]).T
    low, high = (gains - gains.mean()).quantile([0.025, 0.975]).to_numpy()
    return table.assign(gain_low=table["gain"] + low, gain_high=table["gain"] + high, ms=[ms for _, ms in runs])
