"""The `fedcmi` command's arguments, printing and exit codes.

Imports are inside each command, so that it waits only for the libraries that it needs.
"""

import argparse
import atexit
import gc
import sys
from collections.abc import Callable, Sequence
from functools import partial
from json import dumps
from pathlib import Path
from typing import Any, NoReturn

import fedcmi_flwr
from fedcmi_flwr import __version__
from fedcmi_flwr.errors import InputError, RunError, printable
from fedcmi_flwr.helpers.disk import usable_path
from fedcmi_flwr.helpers.global_state import safe_streams
from fedcmi_flwr.helpers.machine import lacks_memory

STUDY = "a TOML file, a ready study, a table or other data, or a Flower app's folder"
DEVICES = ["auto", "cpu", "cuda"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return 0, 1 if training failed, 2 for bad input, or 130 on Ctrl-C."""
    verb = None
    atexit.register(gc.freeze)  # collecting torch's objects on the way out takes a second
    try:
        with safe_streams():
            arguments = vars(_parser().parse_args(argv))
            verb = arguments.pop("verb")
            for name in arguments.keys() & {"source", "ledger", "file"}:
                usable_path(arguments[name], verb)
            globals()[f"_{verb}"](**arguments)
    except (InputError, RunError) as error:
        return _fail(error, 2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not lacks_memory(error):
            raise
        return _fail(f"out of memory. {error}".strip(), 1)
    except KeyboardInterrupt:
        resumes = " The same command resumes." if verb == "run" else ""
        return _fail(f"stopped.{resumes}", 130)
    return 0


def _fail(why: object, status: int) -> int:
    with safe_streams():
        print(f"fedcmi: {printable(why)}", file=sys.stderr)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="fedcmi",
        description="How well a federated model generalizes, to new data and to new clients.",
    )
    parser.add_argument("--version", action="version", version=f"fedcmi {__version__}")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")

    def verb(name: str, summary: str) -> argparse.ArgumentParser:
        return verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def study_arguments(command: argparse.ArgumentParser, default: str) -> None:
        add = command.add_argument
        add("study", nargs="?", default=default, help=f"{STUDY} ({default})")
        add("--out", metavar="DIR", help="the ledger's folder (ledgers/STUDY)")

    run = verb("run", "train a study, or resume it, and report")
    study_arguments(run, "quickstart")
    _run_options(run)

    analyze = verb("analyze", "print the gaps and bounds of a ledger or an .npz")
    analyze.add_argument("source", metavar="LEDGER|FILE.npz")
    analyze.add_argument(
        "--estimator", type=str.lower, choices=["pooled", "paper"], default="pooled"
    )
    analyze.add_argument("--all-bounds", action="store_true", help="add js, kl, chi2 and moment")
    analyze.add_argument(
        "--failure",
        type=float,
        default=0.05,
        metavar="D",
        help="a certificate's probability of error (0.05)",
    )

    report = verb("report", "write the figures, tables and HTML page of a ledger or an .npz")
    report.add_argument("ledger", metavar="LEDGER|FILE.npz")
    report.add_argument("--data", action="store_true", help="read the data again and show images")

    export = verb("export", "write one point's loss, V, U and draw to an .npz")
    export.add_argument("ledger")
    export.add_argument("file", metavar="FILE.npz")

    fit = verb("fit", "train a study's recipe on all its data, and write the model")
    fit.add_argument("study", help=STUDY)
    fit.add_argument("file", metavar="MODEL.npz")
    fit.add_argument("--device", type=str.lower, choices=DEVICES, default="auto")

    exact = verb("exact", "enumerate small problems for their true gaps and bounds")
    exact.add_argument("file", metavar="FILE.json")

    federate = verb("federate", "run a study on real local nodes, with TLS")
    study_arguments(federate, "federation")
    add = federate.add_argument
    add("--share", choices=["sums", "records"], default="sums", help="what nodes may send (sums)")
    add("--min-records", type=int, default=10, metavar="N", help="the fewest in a node's sum (10)")
    verb("studies", "list the ready studies")

    for add in run.add_argument, fit.add_argument, federate.add_argument:
        add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a study key")
        for name, meaning in ("label", "outcome"), ("client", "site"):
            as_override = partial(_as_override, f"data.{name}")
            summary = f"the column of the {meaning}, as data.{name}"
            add(
                f"--{name}",
                action="append",
                dest="set",
                type=as_override,
                metavar="COLUMN",
                help=summary,
            )
    for command in (analyze, report, export):
        command.add_argument("--loss", metavar="NAME", help="one of the ledger's losses")
    for command in (analyze, export):
        command.add_argument("--round", type=int, metavar="N", help="an evaluated round (the last)")
    for command in (export, fit):
        command.add_argument("--point", type=int, metavar="N", help="a sweep's point, from 0")
    for command in (analyze, exact):
        command.add_argument("--json", action="store_true", help="print JSON and nothing else")
    return parser


def _as_override(key: str, text: str) -> str:
    """Quote a flag's value as TOML, so that a column called 2020 or true stays a name."""
    return f"{key}={dumps(text, ensure_ascii=False)}"


def _run_options(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("--engine", type=str.lower, choices=["flower", "local"], help="local needs no Ray (flower)")
    add("--device", type=str.lower, choices=DEVICES, help="where clients train (auto)")
    add("--gpus-per-client", type=float, metavar="FRACTION", help="an actor's share of a GPU (1)")
    add("--ray-address", metavar="HOST:PORT", help="simulate on this Ray cluster")
    add("--superlink", metavar="CONNECTION", help="use the real nodes of this Flower connection")
    add("--nodes", type=int, metavar="N", help="nodes to simulate (one a core), or to await")
    add("--memory", type=float, metavar="GIB", help="memory to use (a quarter of the machine's)")
    add("--timeout", type=float, metavar="SECONDS", help="the wait for a node (real ones: 600)")
    add("--checkpoint-every", type=float, metavar="SECONDS", help="time between checkpoints (30)")
    add("--dry-run", action="store_true", help="check the study and estimate its cost")


def _run(study: str, out: str | None, set: list[str], dry_run: bool, **options: Any) -> None:
    from fedcmi_flwr import api

    _launch(api.dry_run if dry_run else api.launch, study, out, set, options)


def _federate(study: str, out: str | None, set: list[str], share: str, min_records: int) -> None:
    from fedcmi_flwr.engines.federation import run_federation

    rules = {"share": share, "min-records": min_records}
    _launch(partial(run_federation, rules=rules), study, out, set, {})


def _fit(study: str, file: str, set: list[str], **choices: Any) -> None:
    from fedcmi_flwr.study.file import parse_override

    fedcmi_flwr.fit(study, file, set=dict(map(parse_override, set)), **choices)


def _launch(
    work: Callable[..., Any],
    study: str,
    out: str | None,
    changes: list[str],
    options: dict[str, Any],
) -> None:
    from rich.console import Console

    from fedcmi_flwr.report.progress import progress_bar
    from fedcmi_flwr.running.ending import finish
    from fedcmi_flwr.study.file import parse_override, read_study
    from fedcmi_flwr.study.job import make_job, make_options

    file = read_study(
        study, dict(map(parse_override, changes)), on_nodes=bool(options.get("superlink"))
    )
    job = make_job(file, out, make_options(**options), {})
    with progress_bar(Console(stderr=True)) as listener:
        outcome = work(job, listener)
    if isinstance(outcome, Path):
        finish(outcome, Console())
        return
    print(printable(outcome))  # a dry run's estimate, or a ledger on another host
    if not isinstance(outcome, str) and outcome.divergence:
        raise RunError(outcome.divergence)


def _analyze(source: str, all_bounds: bool, json: bool, **choices: Any) -> None:
    from rich.console import Console

    from fedcmi_flwr.report.terminal import show
    from fedcmi_flwr.results.verbs import divergence

    analysis = fedcmi_flwr.analyze(source, **choices)
    if json:
        _print_json(analysis)
    else:
        show(analysis, Console(), all_bounds=all_bounds)
    if problem := divergence(analysis):
        raise RunError(problem)


def _report(ledger: str, data: bool, loss: str | None) -> None:
    from fedcmi_flwr.api import images_of
    from fedcmi_flwr.report import write

    if data and Path(ledger).is_file():
        raise InputError(f"--data needs a ledger: {ledger} holds no records, nor where they lie")
    page = write(ledger, images=images_of(Path(ledger)) if data else None, loss=loss)
    print(f"Report: {printable(page)}")


def _export(ledger: str, file: str, **choices: Any) -> None:
    fedcmi_flwr.export(ledger, file, **choices)
    print(f"Wrote {printable(file)}")


def _exact(file: str, json: bool) -> None:
    result = fedcmi_flwr.exact(file)
    if json:
        _print_json(result)
    else:
        print(printable(result.to_frame().to_string(float_format="{:.4f}".format)))


def _studies() -> None:
    from fedcmi_flwr.study.file import opening_comment, ready_studies

    for name, file in ready_studies().items():
        print(f"{name:<22}{opening_comment(file).splitlines()[0]}")


def _print_json(result: Any) -> None:
    print(dumps(result.to_dict(), indent=1, allow_nan=False))
