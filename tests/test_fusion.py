"""`fuse`: the paper, the promises of the default rule, and what holds for every method."""

import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from crowds import random_sets, random_sources, rows_of
from numba.core.caching import CacheImpl
from oracles import iou, paper_wbf
from torchvision.ops import batched_nms

from fastai_ensemble import Detections, DetectionSet, fuse
from fastai_ensemble._native.compiling import kernel, subkernel
from fastai_ensemble.fusion import METHODS, index, jobs

BOX, FAR = [10, 10, 50, 50], [200, 200, 240, 240]
NOTHING = Detections([], [], [])
every_method = pytest.mark.parametrize("method", METHODS)


def one(box=BOX, score=0.9, label=1, **kwargs):
    return Detections([box], [score], [label], **kwargs)


def test_the_worked_example():
    first = Detections(np.array([[15, 30, 52, 140], [34, 20, 78, 130]]) / 144, [0.98, 0.78], [0, 0])
    second = Detections(np.array([[30, 45, 68, 140], [25, 5, 64, 110]]) / 144, [0.86, 0.82], [0, 0])
    fused = fuse([first, second], "wbf_paper", iou_thr=0.3)
    assert rows_of(fused).tolist() == [pytest.approx([0.17667959, 0.17724483, 0.44969315, 0.90681525, 0.86, 0])]
    assert fused.members(0) == [(0, 0), (0, 1), (1, 0), (1, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_the_paper_method_follows_the_paper(seed):
    sources, options = random_sources(seed, 1 + seed % 4), {"iou_thr": 0.2 + seed / 30, "allows_overflow": seed > 9}
    np.testing.assert_allclose(rows_of(fuse(sources, "wbf_paper", **options)), paper_wbf(sources, **options), 1e-6)


def plain_default_rule(sources, weights, sharpness=12):
    """The rule as docs/fusion.md words it."""
    left = [(row, source) for source, own in enumerate(sources) for row in rows_of(own)]
    left.sort(key=lambda entry: -entry[0][4] * weights[entry[1]])
    fused, has_voted = [], set()
    while left:
        (seed, seed_source), voters = left.pop(0), {}
        for position, (row, source) in enumerate(left):
            overlap = iou(seed[:4], row[:4]) if source != seed_source and row[5] == seed[5] else 0
            if overlap > (0.75 if id(row) in has_voted else 0.6) and overlap * row[4] > voters.get(source, [0])[0]:
                voters[source] = overlap * row[4], overlap, position
        rows = np.array([seed, *(left[position][0] for *_, position in voters.values())])
        votes = rows[:, 4] * [weights[source] for source in (seed_source, *voters)]
        box = np.average(rows[:, :4], 0, votes)
        box = np.average(rows[:, :4], 0, votes * [(iou(box, row[:4]) + 1e-3) ** sharpness for row in rows])
        won = min(1, np.dot(votes, [iou(box, row[:4]) for row in rows]) / sum(weights) / seed[4]) ** 2
        fused.append([*box, seed[4] * won / (seed[4] * won + 1 - seed[4] + 0.04 * (1 - won)), seed[5]])
        has_voted |= {id(left[position][0]) for *_, position in voters.values()}
        joined = {position for _, overlap, position in voters.values() if overlap > 0.75}
        left = [entry for position, entry in enumerate(left) if position not in joined]
    fused = np.array(fused)
    rivals = [[iou(row[:4], other[:4]) for other in fused if other[5] == row[5] and other[4] > row[4]] for row in fused]
    fused[:, 4] *= [np.exp(-1.4 * np.square(overlaps).sum()) for overlaps in rivals]
    return fused[(-fused[:, 4]).argsort()]


@pytest.mark.parametrize("seed", range(10))
def test_the_default_rule_follows_its_description(seed):
    sources = random_sources(seed, 2 + seed % 3)
    weights = np.random.default_rng(seed).uniform(0.5, 3, len(sources)) if seed % 2 else [1] * len(sources)
    np.testing.assert_allclose(rows_of(fuse(sources, weights=weights)), plain_default_rule(sources, weights), 1e-5)


@pytest.mark.parametrize("sharpness", [0, 0.9, 2.5])
def test_sharpness_may_be_a_fraction(sharpness):
    sources = random_sources(0)
    np.testing.assert_allclose(
        rows_of(fuse(sources, sharpness=sharpness)), plain_default_rule(sources, [1] * 3, sharpness), 1e-6
    )


@every_method
@pytest.mark.parametrize("seed", range(4))
def test_the_members_weights_give_the_fused_box_and_its_fields(method, seed):
    sets, _ = random_sets(seed, n_images=4)
    sets = [DetectionSet(Detections(*own.columns[:3], fields={"copy": own.boxes}) for own in source) for source in sets]
    options = {"weights": [1, 2, 3], "max_boxes": 8, "skip_box_thr": 0.1, "iou_thr": 1 if seed == 3 else None}
    for fused, *sources in zip(fuse(sets, method, **options), *sets):
        assert fused == fuse(sources, method, **options)
        fused = fused[::-1]
        for row, box in enumerate(fused.boxes):
            members = torch.stack([sources[source].boxes[own] for source, own in fused.members(row)])
            weights = fused.member_weights(row)
            torch.testing.assert_close(weights @ members, box, atol=1e-3, rtol=0)
            assert torch.equal(fused.fields["copy"][row], members[weights.argmax()])


def test_a_field_that_a_source_lacks_is_left_out():
    assert not fuse([one(fields={"track": [1]}), one()]).fields
    assert fuse([one(), one(fields={"track": [7]})], weights=[0, 1]).fields["track"].tolist() == [7]


@pytest.mark.parametrize("method", ["wbf", "soft_nms"])
def test_a_pile_of_boxes_is_refused(method):
    pile = one()[np.zeros(10_000, int)]
    with pytest.raises(ValueError, match=r"image 1 has thousands of boxes on one spot.*skip_box_thr"):
        fuse(
            [DetectionSet([one(), pile])] * 2, method, **{"min_score": 0, "sigma": 1e6} if method == "soft_nms" else {}
        )
    assert len(fuse([pile] * 2, "nms")) == 1


@every_method
@pytest.mark.parametrize("outliers", [[1e12], [1e6, -1e12, 1e18, 1e30]])
def test_far_outliers_leave_the_search_local(method, outliers):
    """Were it not local, this would pass the limit on pairs many times over."""
    sources = random_sources(0, 2, n_objects=80_000, n_labels=1, extent=20_000)
    far = Detections([[value, value, value, value] for value in outliers], [0.5] * len(outliers), [0] * len(outliers))
    crowd = Detections(*DetectionSet([sources[0], far]).columns[:3])
    fused = fuse([crowd, sources[1]], method)
    assert fused[fused.boxes[:, 0].abs() < 1e5] == fuse(sources, method)
    assert len(crowd) ** 2 // index.LANES > 10 * index.MAX_PAIRS


@pytest.mark.parametrize("seed", range(5))
def test_nms_agrees_with_torchvision(seed):
    sources = random_sources(seed, n_objects=[10, 2000][seed % 2], extent=[100, 600][seed % 2])
    boxes, scores, labels = (
        torch.cat([getattr(own, name) for own in sources]) for name in ("boxes", "scores", "labels")
    )
    assert (
        fuse(sources, "nms").scores.tolist()
        == scores[batched_nms(boxes.double(), scores.double(), labels, 0.5)].tolist()
    )


@every_method
def test_a_crowd_fuses_as_its_separate_parts_do(method):
    """The crowd goes through the tree, and each part through the plain scan."""
    parts = [random_sources(seed, n_objects=60, n_labels=1) for seed in range(30)]
    shifts = [np.array([seed % 6, seed // 6] * 2) * 128 - 256 for seed in range(30)]
    parts = [
        [Detections(own.boxes.numpy() + shift, own.scores, own.labels) for own in part]
        for part, shift in zip(parts, shifts)
    ]
    crowd = [Detections(*DetectionSet(own).columns[:3]) for own in zip(*parts)]
    expected = np.concatenate([rows_of(fuse(part, method)) for part in parts])
    found = rows_of(fuse(crowd, method))
    assert len(found) > 1100
    np.testing.assert_allclose(found[np.lexsort(found.T[::-1])], expected[np.lexsort(expected.T[::-1])], 1e-6)


@every_method
@pytest.mark.parametrize("seed", range(10))
def test_order_makes_no_difference_even_with_ties(method, seed):
    rng = np.random.default_rng(seed)

    def coarse():
        corners = rng.integers(0, 3, (12, 4)) + np.array([0, 0, 8, 8])
        return Detections(corners, rng.choice([0, 0.5, 1], 12), rng.integers(2, size=12))

    sources, weights = [coarse() for _ in range(4)], rng.choice([1, 2], 4)
    before, options = pickle.dumps(sources), {"class_agnostic": seed > 6}
    expected = fuse(sources, method, weights, **options)
    for _ in range(5):
        order = rng.permutation(4)
        shuffled = [sources[source][rng.permutation(12)] for source in order]
        assert fuse(shuffled, method, weights[order], **options) == expected
    scores = expected.scores
    assert pickle.dumps(sources) == before and expected.boxes.isfinite().all()
    assert (scores[:-1] >= scores[1:]).all() and 0 <= scores.min() <= scores.max() <= 1


@every_method
def test_a_set_is_fused_image_by_image(method, monkeypatch):
    monkeypatch.setattr(jobs, "_BOXES_PER_JOB", 100)
    monkeypatch.setattr(jobs, "_JOBS_PER_WAVE", 3)
    sources, _ = random_sets(n_images=300)
    sources[1] = DetectionSet([own[:0] if image % 7 == 0 else own for image, own in enumerate(sources[1])])
    fused, expected = fuse(sources, method, max_boxes=6), [fuse(image, method)[:6] for image in zip(*sources)]
    assert list(fused) == expected and fused.vocab == sources[0].vocab
    for image in (0, 150, 299):
        assert fused[[image]][0].members(-1) == expected[image].members(-1) != []


def test_a_lone_source_comes_back_unchanged():
    source = random_sources(0)[0]
    source = source[source.scores.argsort(descending=True)]
    assert fuse([source]) == fuse([one(), source], weights=[0, 2]) == source


@pytest.mark.parametrize("score", [0, 0.3, 1])
@pytest.mark.parametrize("box", [[0.1, -7.3, 50.7, 33.3], [5, 5, 5, 9]])
def test_exact_agreement_gives_back_the_box_and_its_score(box, score):
    worse = Detections([box, np.add(box, 1)], [score, score / 2], [1, 1])[: 2 if score else 1]
    for n_sources in (2, 70):
        assert fuse([worse] * n_sources, weights=range(1, n_sources + 1))[0] == one(box, score)


def test_a_source_votes_once_and_absence_lowers_the_score():
    twice = Detections([BOX, BOX], [0.9, 0.9], [1, 1])
    scores = [fuse(sources).scores[0] for sources in ([one(), one()], [one(), NOTHING], [one(), NOTHING, NOTHING])]
    assert scores[0] > scores[1] == fuse([twice, NOTHING]).scores[0] > scores[2]


def test_weights_pull_the_box_and_the_score():
    near = one([12, 10, 52, 50])
    assert 10 < fuse([one(), near], weights=[3, 1]).boxes[0, 0] < 10.5
    assert fuse([one(), one(FAR)], weights=[1, 3]).boxes.tolist() == [FAR, BOX]


def test_a_near_miss_votes_and_stays_as_a_runner_up():
    fused = fuse([one(), one([18, 10, 58, 50], 0.8)])
    assert [fused.members(index) for index in (0, 1)] == [[(0, 0), (1, 0)], [(1, 0)]]
    assert fused.scores[0] > 0.5 > fused.scores[1]


@pytest.mark.parametrize("size", [(300, 300), None])
def test_regions(size):
    whole = Detections([FAR, [60, 0, 160, 40]], [0.9, 0.8], [1, 1], size)
    tile = Detections([[60, 0, 99.6, 40], [0, 0, 20, 20]], [1, 0.7], [1, 1], size, region=[0, 0, 100, 100])
    fused = fuse([whole, tile])
    assert fused[:2] == whole  # The tile could see neither whole, and its cut box is no object.
    assert fused.boxes[2:].tolist() == [[0, 0, 20, 20]] and fused.scores[2] < 0.7
    assert fuse([DetectionSet([whole] * 2), DetectionSet([tile] * 2)])[1] == fused
    both = Detections([], [], [], size, region=[[0, 0, 100, 100], [150, 150, 300, 300]])
    assert fuse([whole, both]).scores.tolist() == pytest.approx([0.8, fuse([one(), NOTHING]).scores.item()])


def test_a_model_does_not_vote_against_a_class_that_it_does_not_know():
    vocab = ["cat", "dog"]
    pets = DetectionSet([Detections([BOX, FAR], [0.9, 0.9], [0, 1])], vocab=vocab)
    dogs = DetectionSet([NOTHING], vocab=["Dog"])
    with pytest.raises(ValueError, match="vocabs of source 0 and source 1 disagree at label 0"):
        fuse([pets, dogs])
    (fused,) = fuse([pets, dogs.with_vocab(vocab)])
    assert fused.names == vocab and fused.scores[0] == np.float32(0.9) > fused.scores[1]


@every_method
def test_edges(method):
    assert len(fuse([NOTHING, NOTHING], method)) == len(fuse([DetectionSet([])] * 2, method)) == 0
    assert len(fuse([DetectionSet([NOTHING] * 3)] * 2, method)) == 3
    assert len(fuse([one(score=0.7), one(FAR, 0.69)], method, skip_box_thr=0.7)) == 1
    assert fuse([one(), one(score=0.5, label=2**40)], method).labels.tolist() == [1, 2**40]
    assert fuse([one(score=0.5), one(label=2)], method, class_agnostic=True).labels[0] == 2
    assert fuse([one(), one(FAR)], method, weights=[1, 0]) == fuse([one()], method)


def spoiled(column, value):
    sources = [DetectionSet([one(), one(), one()]) for _ in range(2)]
    getattr(sources[1][2], column).view(-1)[0] = value
    return sources


def named(*items):
    return DetectionSet([one()] * len(items), items)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fuse([]), ValueError, "`sources` is empty"),
        (lambda: fuse(named("a")), TypeError, "pass a list of sets"),
        (lambda: fuse([one(), named("a")]), TypeError, "source 1 is a DetectionSet"),
        (lambda: fuse([one(), Detections([BOX], None, [1])]), ValueError, "source 1 has no scores"),
        (lambda: fuse(spoiled("boxes", torch.nan)), ValueError, r"source 1, image 2: `boxes\[0\]` is \[nan"),
        (lambda: fuse(spoiled("boxes", 99)), ValueError, "source 1, image 2: .* inverted"),
        (lambda: fuse([own[2] for own in spoiled("scores", 2)]), ValueError, r"source 1: `scores\[0\]` is 2"),
        (lambda: fuse([named("a"), named("a", "b")]), ValueError, "source 0 has 1 images and source 1 has 2"),
        (lambda: fuse([named("a", "b"), named("x/a", "c")]), ValueError, "source 1 are of different.*image 1"),
        (lambda: fuse([named("x/a", "y/a"), named("y/a", "z/a")]), ValueError, "different images: image 1"),
        (lambda: fuse([one(size=(60, 60)), one(size=(70, 60))]), ValueError, r"source 1 .* \(70, 60\)"),
        (lambda: fuse([one()] * 2, weights=[1, -1]), ValueError, "-1.0 for source 1"),
        (lambda: fuse([one()] * 2, weights=[0, 0]), ValueError, "silences every source"),
        (lambda: fuse([one()], iou_thr=50), ValueError, "`iou_thr` is 50"),
        (lambda: fuse([one()], iou_thr=[0.5]), TypeError, r"`iou_thr` is \[0.5\]"),
        (lambda: fuse([one()], "nms", sigma=1), TypeError, "`sigma` is no setting of the method 'nms'"),
        (lambda: fuse([one()], "wbf_paper", conf_type="mean"), ValueError, "`conf_type` is 'mean'"),
    ],
)
def test_bad_input_names_the_source_and_the_image(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_too_many_boxes_are_refused():
    many = one()[np.zeros(jobs.MAX_BOXES // 100 + 1, int)]
    with pytest.raises(ValueError, match="2,000,100 boxes, and the limit is 2,000,000"):
        fuse([many] * 100)
    with pytest.raises(ValueError, match="image 1 has 2,000,100 boxes"):
        fuse([DetectionSet([NOTHING, many])] * 100)


def test_threads_and_fork():
    sources, _ = random_sets(n_images=400)
    expected = fuse(sources)
    with ThreadPoolExecutor(4) as pool:
        assert all(fused == expected for fused in pool.map(fuse, [sources] * 8))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fuse, [sources]).get(60) == expected


def test_kernels_work_where_nothing_can_be_cached(monkeypatch):
    """numba finds no place for its cache, as in a read-only install with a read-only home."""

    def double(value):
        return 2 * value

    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert kernel(double)(3) == 6
    sources = Path(__file__).parents[1].glob("fastai_ensemble/**/*.py")
    assert [file.name for file in sources if b"cache=True" in file.read_bytes()] == ["compiling.py"]


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="only with numba's bounds checks on")
def test_the_bounds_checks_reach_our_kernels():
    @subkernel
    def read(values, position):
        return values[position]

    with pytest.raises(IndexError):
        kernel(lambda values: read(values, len(values)))(np.zeros(3))
