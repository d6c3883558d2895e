import matplotlib
import matplotlib.pyplot as plt
import pytest
from fastai.torch_core import set_seed

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    set_seed(0)
    yield
    plt.close("all")
