import os
import tempfile

# Several workers share the cores, so a thread that waits must not spin. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import matplotlib
import matplotlib.pyplot as plt
import pytest
from fastai.torch_core import set_seed

matplotlib.use("Agg")
# Ultralytics must reach no network, install nothing, and leave the user's settings alone.
_yolo_settings = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=_yolo_settings.name)


@pytest.fixture(autouse=True)
def _seeded_and_tidy():
    set_seed(0)
    yield
    plt.close("all")
