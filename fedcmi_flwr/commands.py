"""What each command does. Imports are inside them, so that each loads only what it needs."""

import json as json_module
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

import fedcmi_flwr

if TYPE_CHECKING:
    from fedcmi_flwr.engines.deployment import Outcome
    from fedcmi_flwr.study.job import Job
    from fedcmi_flwr.wire.events import Listener


def run(study: str, out: str | None, set: list[str], dry_run: bool, **options: Any) -> None:
    job = _job(study, out, set, options)
    if dry_run:
        from fedcmi_flwr.engines.dry_run import estimate
        from fedcmi_flwr.report.progress import progress_bar

        with progress_bar(Console(stderr=True)) as listener:
            cost = estimate(job, listener)
        print(cost.describe())
    else:
        from fedcmi_flwr.engines.launch import launch

        _train_and_report(job, launch)


def federate(study: str, out: str | None, set: list[str]) -> None:
    from fedcmi_flwr.engines.federation import run_federation

    _train_and_report(_job(study, out, set, {}), run_federation)


def analyze(source: str, all_bounds: bool, json: bool, **choices: Any) -> None:
    from fedcmi_flwr.report.terminal import show

    analysis = fedcmi_flwr.analyze(source, **choices)
    if json:
        _print_json(analysis.to_dict())
    else:
        show(analysis, Console(), all_bounds=all_bounds)


def report(ledger: str, data: bool, loss: str | None) -> None:
    from fedcmi_flwr.report import write

    images = None
    if data:
        from fedcmi_flwr.images import images_of

        images = images_of(Path(ledger))
    print(f"Report: {write(ledger, images=images, loss=loss)}")


def forecast(ledger: str, json: bool) -> None:
    from fedcmi_flwr.report.terminal import show_forecast

    outlook = fedcmi_flwr.forecast(ledger)
    if json:
        _print_json(outlook.to_dict())
    else:
        show_forecast(outlook, Console())


def export(ledger: str, file: str, **choices: Any) -> None:
    fedcmi_flwr.export(ledger, file, **choices)
    print(f"Wrote {file}")


def exact(file: str, json: bool) -> None:
    result = fedcmi_flwr.exact(file)
    if json:
        _print_json(result.to_dict())
    else:
        print(result.to_frame().to_string(float_format="{:.4f}".format))


def studies() -> None:
    from fedcmi_flwr.study.file import ready_studies

    for name, file in ready_studies().items():
        summary = file.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<22}{summary}")


def _job(study: str, out: str | None, overrides: list[str], options: dict[str, Any]) -> "Job":
    from fedcmi_flwr.study.file import parse_override, read_study
    from fedcmi_flwr.study.job import make_job, make_options

    study_file = read_study(study, dict(map(parse_override, overrides)))
    return make_job(study_file, out, make_options(**options), {})


def _train_and_report(job: "Job", train: "Callable[[Job, Listener], Path | Outcome]") -> None:
    from fedcmi_flwr.report.closing import close
    from fedcmi_flwr.report.progress import progress_bar

    with progress_bar(Console(stderr=True)) as listener:
        ledger = train(job, listener)
    if isinstance(ledger, Path):
        close(ledger, Console())
        return
    print(ledger.table, ledger.advice, sep="\n")
    if ledger.divergence:
        raise fedcmi_flwr.RunError(ledger.divergence)


def _print_json(keys: dict[str, Any]) -> None:
    print(json_module.dumps(keys, indent=1, allow_nan=False))
