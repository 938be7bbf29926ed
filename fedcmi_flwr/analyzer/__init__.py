"""From stored losses to results. `docs/results.md` says how to read them."""

from fedcmi_flwr.analyzer.results import Analysis, PointResult
from fedcmi_flwr.analyzer.verbs import analyze, export

__all__ = ["Analysis", "PointResult", "analyze", "export"]
