"""What the benchmarks take from MONAI."""

from unittest import mock

# MONAI marks two classes for TorchScript on import, and torch has withdrawn that mark.
with mock.patch("torch.jit.interface", lambda cls: cls, create=True):
    from monai.inferers import sliding_window_inference
    from monai.metrics import DiceMetric

__all__ = ["DiceMetric", "sliding_window_inference"]
