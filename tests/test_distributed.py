"""Two real processes on gloo report what one does."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from crowds import rows_of
from detectors import fcos
from fastai.vision.all import Resize
from scenes import SCENES, block_dls, plain_learner
from segmenters import KINDS, echo_learner, random_case
from test_detection_learner import taught_by_itself
from test_seg_learner import make_learner

from fastai_ensemble import MeanAP, SegmentationReport, WBFCallback, ensemble_masks, seg_metrics, seg_scores


def measure_options(context):
    """Every option of the metrics. In the last case only the last image, on the second rank, shows logits as such."""
    cases = [random_case(np.random.default_rng(seed), kind)[:4] for kind in KINDS for seed in range(3)]
    late = torch.rand(5, 1, 6, 7)
    late[-1] -= 0.5
    values = []
    for logits, targets, void, options in [*cases, (late, torch.randint(2, (5, 6, 7)), (), {"per_image": True})]:
        learn = echo_learner(logits, targets, seg_metrics(void, **options))
        with context(learn):
            values += learn.validate()[1:]
            report = SegmentationReport.from_learner(learn, **options)
        values += [*report.to_dataframe().fillna(-1).to_numpy().flat, *(one.position for one in report.worst)]
        values += [report.best_threshold] if "thresh" in options else []
    return [None if value is None else float(value) for value in values]


def measure(folder, context=lambda learn: learn.no_logging()):
    """Each loader has an odd number of items, so the second rank's share ends in a duplicate."""
    segmenter = make_learner(folder, bs=2)
    segmenter.dls.valid = segmenter.dls.valid.new(segmenter.dls.train_ds)
    reader = plain_learner(block_dls(folder, SCENES[:3], item_tfms=Resize(40)), metrics=MeanAP())
    torch.manual_seed(0)
    detector = taught_by_itself(folder, fcos(), metrics=MeanAP())
    for module in detector.model.modules():  # Each rank would gather statistics of its own.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0
    options = measure_options(context)
    with context(segmenter), context(reader), context(detector):
        segmenter.fit(1, 0.0)
        detector.fit(1, 0.0, cbs=WBFCallback())
        report = SegmentationReport.from_learner(segmenter, n_worst=3)
        preds, targs = reader.tta_wbf()
        masks, true_masks = ensemble_masks([segmenter, segmenter], views=2)
        lone, _ = segmenter.tta_masks(items=masks.items[:1], save_to=folder.parent / "saved")  # One rank has none.
        return {
            "options": options,
            "masks": [*seg_scores(masks, true_masks).values(), int(lone[0].sum()), lone.classes.n_classes],
            "mask report": SegmentationReport.from_learner(segmenter, views=2).to_dataframe().iou.tolist(),
            "metrics": list(segmenter.recorder.values[-1][2:]),
            "report": [report.void_share, *report.most_confused().pixels, *(one.position for one in report.worst)],
            "maps": [reader.validate()[1], reader.validate(cbs=WBFCallback())[1]],
            "fused": [float(value) for found in preds for value in rows_of(found).flat],
            "order": [int(item.stem[-1]) for item in targs.items],
            "trained": [detector.recorder.values[-1][2], detector.validate()[1]],
        }


def failures(folder, context):
    """What each call raises on this rank, where only the last image, which is the second rank's, fails."""
    learn = plain_learner(block_dls(folder, SCENES[:2], item_tfms=Resize(40)), metrics=MeanAP())

    def decode(output, images):
        if any(1 in record["labels"] for record in output):  # Blue.
            raise ValueError("no blue")
        return output

    broken = folder / "broken.png"
    broken.write_text("not an image")
    items = [folder / "scene0.png", broken]
    calls = [
        lambda: learn.tta_wbf(items=items),
        lambda: learn.tta_wbf(decode=decode),
        lambda: learn.validate(cbs=WBFCallback(decode=decode)),
    ]
    errors = []
    with context(learn):
        skipped = [Path(item).name for item in learn.tta_wbf(items=items, errors="skip")[0].skipped]
        for call in calls:
            with pytest.raises((OSError, ValueError), match=r"broken.png|no blue") as caught:
                call()
            errors.append([caught.type.__name__, len(getattr(caught.value, "results", [[]])[0])])
    return [skipped, errors]


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120))
    from fastai.distributed import DistributedDL

    def broadcast(_, indices, source):  # fastai's own needs CUDA.
        indices = torch.tensor(indices)
        dist.broadcast(indices, source)
        return indices.tolist()

    DistributedDL._broadcast = broadcast
    own = Path(folder) / str(rank)
    own.mkdir()
    (own / "result.json").write_text(json.dumps(measure(own, lambda learn: learn.distrib_ctx(sync_bn=False))))
    (own / "failures.json").write_text(json.dumps(failures(own, lambda learn: learn.distrib_ctx(sync_bn=False))))
    dist.destroy_process_group()


def test_every_rank_reports_the_single_process_values_and_any_ranks_failure(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path),), nprocs=2)
    expected = measure(tmp_path)
    assert all(0.05 < value < 1 for value in [expected["maps"][0], *expected["trained"]])
    for rank in "01":
        result = json.loads((tmp_path / rank / "result.json").read_text())
        assert result == {name: pytest.approx(values) for name, values in expected.items()}
        expected_failures = [["broken.png"], [["OSError", 1], ["ValueError", 1], ["ValueError", 0]]]
        assert json.loads((tmp_path / rank / "failures.json").read_text()) == expected_failures
