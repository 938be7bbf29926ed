"""From stored losses to results. `docs/results.md` says how to read them."""

from fedcmi_flwr.analyzer.outlook import Outlook, forecast
from fedcmi_flwr.analyzer.results import Analysis, PointResult
from fedcmi_flwr.analyzer.verbs import analyze, export

__all__ = ["Analysis", "Outlook", "PointResult", "analyze", "export", "forecast"]
