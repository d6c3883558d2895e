"""What `tta_masks` gives: saving, run lengths, scores and pictures; and ensembles."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.vision.all import BCEWithLogitsLossFlat, MaskBlock, Resize
from oracles import sklearn_scores
from painted import CODES, SIZES, NearestColour, assert_same_but_for_edges, painted_learner, write_pairs
from PIL import Image
from test_tta_masks import TRUTHS, labels_learner, noisy_learner, redness

from fastai_ensemble import (
    ClassMaskBlock,
    MaskSet,
    MeanDice,
    SegmentationReport,
    Views,
    ensemble_masks,
    seg_scores,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("painted"))


def read_back(block, file):
    return np.asarray(block.type_tfms[0](file))


PALETTE = np.array([[9, 9, 9], [200, 0, 0], [0, 0, 0], [1, 2, 3]], np.uint8)
STORED = {
    "indices": ({}, lambda mask: mask),
    "colours": ({"colors": PALETTE.tolist()}, lambda mask: PALETTE[mask]),
    "ids": ({"ids": {7: 0, 300: 1, 1: 2, 26: 3}}, lambda mask: np.array([7, 300, 1, 26], np.uint16)[mask]),
}


@pytest.mark.parametrize("kind", STORED)
def test_saved_masks_are_read_back_by_the_learners_block(tmp_path, kind):
    block = ClassMaskBlock(CODES, **STORED[kind][0])
    files = write_pairs(tmp_path, store=lambda mask: Image.fromarray(STORED[kind][1](mask)))
    learn = painted_learner(files, block=block)
    for _ in range(2):
        learn.tta_masks()[0].save(tmp_path / "saved")
    preds, targs = learn.tta_masks(save_to=tmp_path / "straight")
    for index, truth in enumerate(TRUTHS):
        saved = [read_back(block, tmp_path / folder / f"{index}.png") for folder in ("saved", "straight")]
        assert all(np.array_equal(mask, truth) for mask in (*saved, preds[index], targs[index]))
    assert len(pickle.dumps(preds)) < 5000


def test_saving_replaces_no_true_mask_and_no_image(files):
    learn, folder = painted_learner(files), files[0].parents[1]
    preds, _ = learn.tta_masks()
    for name in ("masks", "images"):
        with pytest.raises(FileExistsError, match=name):
            preds.save(folder / name)
        with pytest.raises(FileExistsError, match=name):
            learn.tta_masks(save_to=folder / name)
    assert np.array_equal(Image.open(folder / "masks/0.png"), TRUTHS[0])


def test_images_of_one_name_keep_their_folders_or_are_refused(tmp_path):
    MaskSet(TRUTHS[:3], ["/a/b/x.jpg", "/a/c/x.jpg", "y.v2.jpg"]).save(tmp_path)
    assert sorted(str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.png")) == [
        "b/x.png",
        "c/x.png",
        "y.v2.png",
    ]
    with pytest.raises(ValueError, match="both be written"):
        MaskSet(TRUTHS[:2], ["x.jpg", "x.tif"]).save(tmp_path)


def test_several_labels_are_saved_apart(tmp_path):
    learn, _, planes = labels_learner(BCEWithLogitsLossFlat())
    preds, _ = learn.tta_masks(save_to=tmp_path, codes=["a", "../b", "c"])
    assert torch.equal(preds[1], planes[1].bool())
    assert np.array_equal(read_back(ClassMaskBlock(["no", "yes"]), tmp_path / "___b/1.png"), planes[1][1])
    assert preds.to_rle()["class"].tolist() == ["a", "../b", "c"] * 5


def test_run_lengths_count_from_1_down_the_columns():
    masks = MaskSet([[[1, 0, 2], [1, 1, 0]], [[0, 0]]], ["a.jpg", "b.jpg"], ["background", "cat", "dog", "Void"])
    assert masks.to_rle().to_numpy().tolist() == [
        ["a", "cat", "1 2 4 1"],
        ["a", "dog", "5 1"],
        ["b", "cat", ""],
        ["b", "dog", ""],
    ]
    assert masks.to_rle("cat", order="C").rle.tolist() == ["1 1 4 2", ""]


def blurry_learner(files, **options):
    return painted_learner(files, item_tfms=Resize(20, "squish"), **options)


def test_scores_are_scikit_learns_at_the_masks_own_sizes_without_void(tmp_path):
    def with_void(mask):
        return Image.fromarray(np.where(np.arange(mask.shape[1]) < 20, np.uint8(255), mask))

    learn = blurry_learner(write_pairs(tmp_path, store=with_void), block=ClassMaskBlock(CODES, void=255))
    preds, targs = learn.tta_masks(views=3)
    expected = sklearn_scores(*(torch.cat([mask.flatten() for mask in own]).long() for own in (preds, targs)), [255])
    assert 0.5 < expected[-1] < 0.99
    for truth in (targs, targs[::-1], list(targs)):
        assert list(seg_scores(preds, truth).values()) == pytest.approx(expected)
    for report in (SegmentationReport.from_learner(learn, views=3), SegmentationReport.from_masks(preds, targs)):
        assert report.to_dataframe().loc["macro avg", "iou"] == pytest.approx(expected[-1])
        assert report.n_pixels == sum(width * height for width, height in SIZES)
        assert {one.truth.shape[::-1] for one in report.worst} == set(SIZES)
        report.plot_worst(2)
    dice = MeanDice(exclude="background", per_image=True)
    assert dice(preds, targs) == pytest.approx(np.mean([dice(preds[[row]], targs[[row]]) for row in range(5)]))
    with pytest.raises(ValueError, match="different images"):
        seg_scores(preds[:2], targs[2:4])


def test_a_mask_that_is_stored_larger_than_its_image_is_scored_at_its_size(tmp_path):
    files = write_pairs(tmp_path, store=lambda mask: Image.fromarray(mask.repeat(2, 0).repeat(2, 1)))
    preds, targs = painted_learner(files).tta_masks()
    assert targs[0].shape == (194, 300) and seg_scores(preds, targs)["mean_iou"] == 1


def test_the_report_finds_the_threshold_of_the_averaged_probabilities(tmp_path):
    files = write_pairs(tmp_path, SIZES * 4, lambda mask: Image.fromarray((mask == 1) * np.uint8(255)))
    model = NearestColour(finish=lambda x: (0.1 + 0.2 * (redness(x) > 0)).logit())
    learn = painted_learner(files, model, ClassMaskBlock(["background", "red"]))
    report = SegmentationReport.from_learner(learn, views=2, exclude=0)
    assert report.best_threshold == pytest.approx(0.2, abs=0.011) and report.to_dataframe().loc["red", "f1"] == 0
    assert SegmentationReport.from_learner(learn, views=2, thresh=0.2).to_dataframe().loc["red", "f1"] == 1
    assert seg_scores(*learn.tta_masks(probs=True), thresh=0.2)["mean_iou"] == 1
    with pytest.raises(ValueError, match="decided already"):
        seg_scores(*learn.tta_masks(), thresh=0.2)


def test_a_set_is_indexed_joined_pickled_and_shown(files):
    preds, targs = painted_learner(files, block=MaskBlock(["background", "$a", "_b", "c"])).tta_masks(probs=True)
    joined = pickle.loads(pickle.dumps(preds[3:] + preds[[0]]))
    assert joined.items == [*files[3:], files[0]] and torch.equal(joined[-1], preds[0]) and len(joined.probs) == 3
    preds.show(targs, max_n=2)
    plt.gcf().canvas.draw()
    assert [ax.get_title() for ax in plt.gcf().axes] == ["0 prediction", "0 truth", "1 prediction", "1 truth"]
    assert sorted(text.get_text() for text in plt.gcf().legends[0].get_texts()) == ["$a", "_b", "c"]
    joined.show()


def test_an_ensemble_is_the_weighted_mean_of_its_learners_however_many_views_each_has():
    (first, images, one), (second, _, other) = noisy_learner((50, 70)), noisy_learner((50, 70), kernel=1)
    preds, targs = ensemble_masks([first, second], views=[1, Views("hv", 1, tile=40)], weights=[1, 3], probs=True)
    expected = (one(images) + 3 * other(images)).detach() / 4
    torch.testing.assert_close(torch.stack(preds.probs), expected, atol=2e-5, rtol=0)
    assert len(targs) == 3


def test_an_ensemble_matches_classes_by_name_through_each_loader(files):
    """Each learner takes the colours that it does not know for the background."""

    def knowing(order, **options):
        def finish(logits):
            others = logits[:, [index for index in range(4) if index not in order or not index]].amax(1)
            return torch.stack([logits[:, index] if index else others for index in order], 1)

        block = MaskBlock([CODES[index] for index in order])
        return painted_learner(files, NearestColour(finish=finish), block, **options)

    learners = [knowing([0, 1], bs=1), knowing([2, 0, 1], item_tfms=Resize(128, "pad"), bs=4), knowing([0, 3])]
    for views in (2, Views("", 1, tile=70)):
        preds, _ = ensemble_masks(learners, files[0].parent, views)
        assert preds.codes == CODES
        for found, truth in zip(preds, TRUTHS, strict=True):
            assert_same_but_for_edges(found, truth)
    _, targs = painted_learner(files).tta_masks()
    reordered, _ = painted_learner(
        files, NearestColour([3, 0, 2, 1]), MaskBlock([CODES[i] for i in (3, 0, 2, 1)])
    ).tta_masks()
    assert seg_scores(reordered, targs)["mean_iou"] == 1


def test_an_ensemble_of_one_channel_and_two(files):
    block = MaskBlock(["background", "red"])
    one = painted_learner(files, NearestColour(finish=redness), block, loss=BCEWithLogitsLossFlat())
    two = painted_learner(files, NearestColour(finish=lambda x: torch.cat([-redness(x), redness(x)], 1)), block)
    assert np.array_equal(ensemble_masks([one, two], files)[0][1], TRUTHS[1] == 1)


def test_classes_that_the_truth_lacks_count_as_its_background(files, tmp_path):
    binary = write_pairs(tmp_path, store=lambda mask: Image.fromarray((mask == 1) * np.uint8(255)))
    first = painted_learner(binary, NearestColour(finish=redness), ClassMaskBlock(CODES[:2]))
    preds, targs = ensemble_masks([first, painted_learner(files)], dl=first.dls.valid)
    assert (preds.codes, targs.codes) == (CODES, CODES[:2]) and seg_scores(preds, targs)["mean_iou"] == 1


def test_folds_are_not_scored_on_each_others_training_images(files):
    folds = [painted_learner(files[:2], train=files[2:]), painted_learner(files[2:], train=files[:2])]
    with pytest.raises(ValueError, match=r"items=.*tta_masks"):
        ensemble_masks(folds)
    (first, first_truth), (second, second_truth) = (fold.tta_masks() for fold in folds)
    assert seg_scores(sum([first, second]), second_truth + first_truth)["mean_iou"] == 1


def test_an_image_that_one_learner_fails_on_is_left_out_for_all(files):
    failing = painted_learner(files, NearestColour(finish=lambda x: x * torch.nan if x.shape[-1] == 83 else x), bs=1)
    with pytest.warns(UserWarning, match="skipped 1"):
        preds, targs = ensemble_masks([painted_learner(files, bs=4), failing], errors="skip")
    assert preds.skipped == [files[1]] and len(targs) == 4 and seg_scores(preds, targs)["mean_iou"] == 1
    with pytest.raises(ValueError, match="NaN") as caught:
        ensemble_masks([painted_learner(files, bs=4), failing])
    assert caught.value.results[0].items[0] == files[0]
