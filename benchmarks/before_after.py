"""The README's picture: of the smears in which six recorded views find more cells than one, the top gain in F1."""

import sys

import matplotlib.pyplot as plt
import recorded

from fastai_ensemble import DetectionReport, fuse, show_before_after

MIN_SCORE = 0.5


def main():
    sources, targs = recorded.load(recorded.CASES["Faster R-CNN, 3 scales × flip"])
    before, after = sources[0], fuse(sources)
    old, new = (DetectionReport(one, targs, min_score=MIN_SCORE).worst_images(None) for one in (before, after))
    best = [(new.f1 - old.f1)[new.hits - old.hits > 0].idxmax()]
    show_before_after(before[best], after[best], targs[best], min_score=MIN_SCORE, figsize=(10, 4.5))
    plt.savefig(sys.argv[1], dpi=100, pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main()
