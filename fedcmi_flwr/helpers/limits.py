"""A size's limit, and the refusal of what goes past it."""

from dataclasses import dataclass

from fedcmi_flwr.errors import InputError


@dataclass(frozen=True)
class Limit:
    most: float
    unit: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{spelled(self.most)} {self.unit}".strip()

    def check(self, size: float, subject: str) -> None:
        if size > self.most:
            found = f"{subject}: at most {self}, not {spelled(size)}."
            raise InputError(f"{found} {self.remedy}".strip())


def spelled(number: float) -> str:
    """With commas, or as a power where there would be too many to count."""
    if number < 10**10:
        return f"{number:,}"
    return f"{number:.3g}".replace("e+", "e") if number < 1e308 else "1e308 or more"
