"""The two ways in which fedcmi fails. Their messages are written for the user."""


class InputError(ValueError):
    """A study, file or argument cannot be used. The command exits with 2."""


class RunError(RuntimeError):
    """Training failed after it had started. The command exits with 1."""


class NodeLostError(RunError):
    """A node's process or host went away. A new Flower run may well get past it."""


def explain(error: BaseException) -> str:
    """Someone else's exception, to quote in one of ours."""
    return f"{type(error).__name__}: {error}"
