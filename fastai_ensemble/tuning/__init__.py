"""Which settings, which weights, which views, and did it help: questions answered on labelled images."""

from .budget import view_budget
from .comparison import compare_fusion
from .search import tune_fusion

__all__ = ["compare_fusion", "tune_fusion", "view_budget"]
