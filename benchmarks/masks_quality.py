"""What each set of views gains in mean IoU, at the masks' own sizes, on models that have levelled off."""

from common import print_header, print_row
from segmenters import SEGMENTERS

from fastai_ensemble import Views, seg_scores

VIEWS = {
    "default": None,
    "`Views('h', 1)`": Views("h", 1),
    "`Views('hv', 1)`": Views("hv", 1),
    "`Views('hv', 1, rot90=True)`": Views("hv", 1, True),
    "`Views('')`: three scales": Views(""),
    "`Views()`: those, mirrored too": Views(),
}


def mean_iou(learn, views):
    return 100 * seg_scores(*learn.tta_masks(views=views))["mean_iou"]


def main():
    learners = [make() for make in SEGMENTERS.values()]
    plain = [mean_iou(learn, 1) for learn in learners]
    print_header("views", *SEGMENTERS)
    print_row("plain", *(f"{score:.2f}" for score in plain))
    for name, views in VIEWS.items():
        print_row(name, *(f"{mean_iou(learn, views) - score:+.2f}" for learn, score in zip(learners, plain)))


if __name__ == "__main__":
    main()
