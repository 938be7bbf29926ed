"""How well a federated model generalizes, to new data and to new clients, and what it leaks."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedcmi_flwr.errors import InputError, RunError

if TYPE_CHECKING:
    from fedcmi_flwr.api import fit, run
    from fedcmi_flwr.models.model_file import load_model
    from fedcmi_flwr.report.notebook import analyze
    from fedcmi_flwr.results import Analysis, export
    from fedcmi_flwr.sampling.draws import draws
    from fedcmi_flwr.theory import exact

__version__ = "0.1.0"
__all__ = [
    "Analysis",
    "InputError",
    "RunError",
    "analyze",
    "draws",
    "exact",
    "export",
    "fit",
    "load_model",
    "run",
]

# A checkout or a Flower app bundle is never built, so strategies/, clients/ and experiments/ lie
# beside this package instead of inside it.
_root = Path(__file__).resolve().parents[1]
if (_root / "pyproject.toml").is_file() and (_root / "strategies").is_dir():
    __path__.append(str(_root))


def __getattr__(name: str) -> Any:
    """Import a verb on first use, so that analysis never waits for torch or Flower."""
    if name in ("report", "theory"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {
        "analyze": "report.notebook",
        "run": "api",
        "fit": "api",
        "draws": "sampling.draws",
        "exact": "theory",
        "load_model": "models.model_file",
    }.get(name, "results")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
