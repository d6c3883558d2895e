"""The fixture imports torch and fastai itself, to spare the process that only starts the workers."""

import os
import tempfile

import matplotlib
import numpy as np
import pytest

# Several workers share the cores, so a thread that waits must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
matplotlib.use("Agg")
# Ultralytics must reach no network, install nothing, and leave the user's settings alone.
_yolo_settings = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=_yolo_settings.name)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    import matplotlib.pyplot as plt
    import torch
    from fastai.torch_core import set_seed

    set_seed(0)
    # Importing Ultralytics changes how arrays print.
    np.set_printoptions(linewidth=75, formatter=None)
    torch.set_printoptions(profile="default")
    yield
    plt.close("all")
