"""How well a federated model generalizes, to new data and to new clients, and what it leaks."""

from pathlib import Path

__version__ = "0.1.0"

# A checkout or a Flower app bundle is never built, so strategies/, clients/ and experiments/ lie
# beside this package instead of inside it.
_root = Path(__file__).resolve().parents[1]
if (_root / "pyproject.toml").is_file() and (_root / "strategies").is_dir():
    __path__.append(str(_root))
