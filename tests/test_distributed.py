"""Two real processes on gloo report what one does."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from crowds import rows_of
from scenes import SCENES, block_dls, plain_learner
from segmenters import KINDS, echo_learner, random_case
from test_detection_learner import coco_dls
from test_seg_learner import make_learner

from fastai_ensemble import MeanAP, SegmentationReport, WBFCallback, detection_learner, seg_metrics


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
    from detectors import fcos
    from fastai.vision.all import Resize

    segmenter = make_learner(folder, bs=2)
    segmenter.dls.valid = segmenter.dls.valid.new(segmenter.dls.train_ds)
    reader = plain_learner(block_dls(folder, SCENES[:3], item_tfms=Resize(40)), metrics=MeanAP())
    torch.manual_seed(0)
    detector = detection_learner(coco_dls(folder, SCENES[:3]), fcos(), metrics=MeanAP("recall"))
    options = measure_options(context)
    with context(segmenter), context(reader), context(detector):
        segmenter.fit(1, 0.0)
        detector.fit(1, 0.0, cbs=WBFCallback())
        report = SegmentationReport.from_learner(segmenter, n_worst=3)
        preds, targs = reader.tta_wbf()
        return {
            "options": options,
            "metrics": list(segmenter.recorder.values[-1][2:]),
            "report": [report.void_share, *report.most_confused().pixels, *(one.position for one in report.worst)],
            "maps": [reader.validate()[1], reader.validate(cbs=WBFCallback())[1]],
            "fused": [float(value) for found in preds for value in rows_of(found).flat],
            "order": [int(item.stem[-1]) for item in targs.items],
            "trained": [detector.recorder.values[-1][2] is not None],
        }


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ.update(ACCELERATE_USE_CPU="true", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    from fastai.distributed import DistributedDL

    def broadcast(_, indices, source):  # fastai's own needs CUDA.
        indices = torch.tensor(indices)
        dist.broadcast(indices, source)
        return indices.tolist()

    DistributedDL._broadcast = broadcast
    own = Path(folder) / str(rank)
    own.mkdir()
    (own / "result.json").write_text(json.dumps(measure(own, lambda learn: learn.distrib_ctx(sync_bn=False))))
    dist.destroy_process_group()


def test_every_rank_reports_the_single_process_values(tmp_path):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path),), nprocs=2)
    expected = measure(tmp_path)
    assert 0 < expected["maps"][0] < 1
    for rank in "01":
        result = json.loads((tmp_path / rank / "result.json").read_text())
        assert result == {name: pytest.approx(values) for name, values in expected.items()}
