"""A tour of both jobs that needs no download: `python -m fastai_ensemble.demo`."""
