"""`run` from Python."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from rich.console import Console

from fedcmi_flwr.data import memory as in_memory
from fedcmi_flwr.engines.deployment import Outcome
from fedcmi_flwr.engines.launch import launch
from fedcmi_flwr.errors import InputError, RunError
from fedcmi_flwr.report.progress import progress_bar
from fedcmi_flwr.results import Analysis, analyze
from fedcmi_flwr.results.verbs import divergence
from fedcmi_flwr.study.code import pack_code
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import make_job, make_options


def run(
    study: str | Path | Mapping[str, Any] = "quickstart",
    *,
    out: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    data: object = None,
    model: Callable[..., Any] | None = None,
    strategy: Callable[..., Any] | None = None,
    engine: Literal["flower", "local"] = "flower",
    device: Literal["auto", "cpu", "cuda"] = "auto",
    gpus_per_client: float | None = None,
    ray_address: str | None = None,
    superlink: str | None = None,
    nodes: int | None = None,
    memory: float | None = None,
    timeout: float | None = None,
    checkpoint_every: float | None = None,
    report: bool = True,
    quiet: bool = False,
) -> Analysis:
    """Train a study, or what its ledger still lacks, and analyze it.

    Args:
        study: A TOML file, a ready study's name, or the same keys as nested dictionaries.
        out: The ledger's folder; by default one under ./ledgers.
        set: Dotted keys to override, such as {"train.lr": 0.05}.
        data: In place of data.source: a DataFrame, (x, y), (x, y, client), a mapping of arrays,
            a torch Dataset with client ids, or a flwr-datasets partitioner.
        model: In place of model.name: `build(input_shape, outputs)`, returning an nn.Module.
        strategy: In place of strategy.name: a function that returns a new Flower strategy.
        report: Whether to write the figures and the HTML report into the ledger.
        quiet: Whether to hide the progress bar and the notes.

    The other arguments are the options of `fedcmi run`.

    Raises:
        InputError: The study cannot be run. Nothing was trained.
        RunError: Training failed or diverged. The ledger keeps what has finished.
    """
    options = make_options(
        engine=engine,
        device=device,
        gpus_per_client=gpus_per_client,
        ray_address=ray_address,
        superlink=superlink,
        nodes=nodes,
        memory=memory,
        timeout=timeout,
        checkpoint_every=checkpoint_every,
    )
    overrides, code = dict(set or {}), {}
    for section, factory in {"model": model, "strategy": strategy}.items():
        if factory is None:
            continue
        is_built = hasattr(factory, "state_dict") and not isinstance(factory, type)
        if is_built or not callable(factory):
            raise InputError(
                f"{section}: pass a function that builds one, as each run needs its own"
            )
        name = f"python:{section}"
        overrides[f"{section}.name"], code[name] = name, pack_code(factory)

    console = Console(stderr=True, quiet=quiet)
    with tempfile.TemporaryDirectory(prefix="fedcmi-") as folder, progress_bar(console) as listener:
        if data is not None:  # as a file, it reaches Flower's processes like any other source
            named = read_study(study, overrides).points[0].study.data
            file = in_memory.save(data, Path(folder), label=named.label, client=named.client)
            overrides["data.source"] = str(file)
        ledger = launch(make_job(read_study(study, overrides), out, options, code), listener)
    if isinstance(ledger, Outcome):
        raise RunError(f"the study has finished out of reach.\n{ledger.table}\n{ledger.advice}")
    analysis = analyze(ledger)
    if report:
        from fedcmi_flwr.report.files import write_report

        console.out(f"Report: {write_report(analysis)}", highlight=False)
    if problem := divergence(analysis):
        raise RunError(problem)
    return analysis
