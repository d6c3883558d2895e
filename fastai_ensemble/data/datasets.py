"""Reading a fastai data set as validation does."""

import copy
from typing import TypeVar

from fastai.data.core import Datasets, TfmdLists
from fasttransform import Pipeline

Dataset = TypeVar("Dataset")


def as_validation(dataset: Dataset) -> Dataset:
    """`dataset` without the transforms that only training has."""
    if isinstance(dataset, Datasets):
        return Datasets(tls=[as_validation(column) for column in dataset.tls], n_inp=dataset.n_inp)
    if isinstance(dataset, TfmdLists):
        dataset = copy.copy(dataset)
        dataset.tfms = Pipeline(dataset.tfms, split_idx=1)
    return dataset


def input_getter(dataset: Datasets) -> Pipeline:
    """The steps from an item to what the data set opens for it, such as the file named in a row of a table."""
    return Pipeline(dataset.tls[0].tfms.fs[:-1], split_idx=1)
