"""The verbs that train. Imports wait, since torch's is slow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from numpy.typing import NDArray
from rich.console import Console

from fedcmi_flwr.errors import InputError, RunError, printable
from fedcmi_flwr.helpers.global_state import one_at_a_time, quickly, safe_streams
from fedcmi_flwr.ledger import Ledger
from fedcmi_flwr.report.progress import progress_bar
from fedcmi_flwr.running import runner
from fedcmi_flwr.running.ending import FarLedger, finish
from fedcmi_flwr.running.recipe import Recipe
from fedcmi_flwr.study.code import pack_code
from fedcmi_flwr.study.data_keys import FROM_PYTHON_TABLE
from fedcmi_flwr.study.file import read_study
from fedcmi_flwr.study.job import Job, Options, make_job, make_options
from fedcmi_flwr.study.keys import KEYS, Study
from fedcmi_flwr.wire.events import Listener

if TYPE_CHECKING:
    from fedcmi_flwr.report.plots.clients import Images
    from fedcmi_flwr.results import Analysis

# By argument: `model=` stands for model.name, and `adapt=` for evaluate.adapt.
_CODE_KEYS = {
    name.removesuffix(".name").rpartition(".")[2]: name
    for name, key in KEYS.items()
    if key.kind == "code"
}


@one_at_a_time()
@safe_streams()
def run(
    study: str | Path | Mapping[str, Any] = "quickstart",
    *,
    out: str | Path | None = None,
    set: Mapping[str, Any] | None = None,
    data: object = None,
    model: Callable[..., Any] | None = None,
    strategy: Callable[..., Any] | None = None,
    losses: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    method: Callable[..., Any] | None = None,
    adapt: Callable[..., Any] | None = None,
    transform: Callable[..., Any] | None = None,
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
) -> "Analysis":
    """Train a study, or what its ledger still lacks, and analyze it.

    Args:
        study: A TOML file, the same keys as nested dictionaries, a ready study's name, or the
            folder of a Flower app.
        out: The ledger's folder; by default one under ./ledgers.
        set: Dotted keys to override, such as {"train.lr": 0.05}.
        data: In place of data.source: a DataFrame, (x, y), (x, y, client), a mapping of arrays,
            a torch or Hugging Face dataset, or a flwr-datasets partitioner. It stays in memory.
        model: In place of model.name: a class or function that builds an nn.Module.
        strategy: In place of strategy.name: a function that returns a new Flower strategy.
        losses, optimizer, method, adapt, transform: In place of model.losses, optimizer.name,
            method.name, evaluate.adapt and data.transform.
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
    functions = {"model": model, "strategy": strategy, "losses": losses}
    functions |= {"optimizer": optimizer, "method": method, "adapt": adapt, "transform": transform}
    console = Console(stderr=True, quiet=quiet)
    job = _job(study, set, data, functions, out, options)
    with progress_bar(console) as listener:
        ledger = launch(job, listener)
    if isinstance(ledger, FarLedger):
        raise RunError(f"the study has finished out of reach.\n{ledger}\n{ledger.divergence}")
    return finish(ledger, console, table=False, report=report)


@one_at_a_time()
@safe_streams()
def fit(
    study: str | Path | Mapping[str, Any],
    file: str | Path,
    *,
    set: Mapping[str, Any] | None = None,
    point: int | None = None,
    data: object = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    quiet: bool = False,
    **functions: Callable[..., Any],
) -> Path:
    """Train a study's recipe once, in this process, on all its clients and records.

    The model goes to an .npz `file`, which `load_model` reads. A sweep needs `point`, counted from
    0. The other arguments, such as `model=`, are those of `run`.
    """
    from fedcmi_flwr import fitting

    options = make_options(engine="local", device=device)
    console = Console(stderr=True, quiet=quiet)
    job = _job(study, set, data, functions, None, options)
    with progress_bar(console) as listener:
        summary = fitting.fit(job, Path(file), point, listener)
    console.out(printable(summary), highlight=False)
    return Path(file)


def _job(
    study: str | Path | Mapping[str, Any],
    changes: Mapping[str, Any] | None,
    data: object,
    functions: Mapping[str, Callable[..., Any] | None],
    out: str | Path | None,
    options: Options,
) -> Job:
    """Make the job, with Python's objects in forms that can reach other processes."""
    overrides, given = dict(changes or {}), {}
    for name, function in functions.items():
        if name not in _CODE_KEYS:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if function is None:
            continue
        builds = name in ("model", "strategy", "optimizer")
        is_built = hasattr(function, "state_dict") and not isinstance(function, type)
        if (builds and is_built) or not callable(function):
            why = " that builds one, as each run needs its own" if builds else ""
            raise InputError(f"{name}: pass a function{why}")
        if is_built and name == "losses" and type(function).__module__.startswith("torch."):
            raise InputError("losses: it is called as losses(model, batch), and gives a dict")
        overrides[_CODE_KEYS[name]] = f"python:{name}"
        given[name] = function
    code = pack_code(given, by_value=bool(options.ray_address or options.superlink))
    datasets: dict[str, Any] = {}
    if data is not None:
        if options.superlink:
            raise InputError("data has no effect with superlink: real nodes read their own files.")
        from fedcmi_flwr.data.memory import read_data

        overrides["data.source"] = FROM_PYTHON_TABLE  # until reading shows whether it is one
        studies = [point.study for point in read_study(study, overrides).points]
        overrides["data.source"], datasets = read_data(data, studies)
    job = make_job(
        read_study(study, overrides, on_nodes=bool(options.superlink)), out, options, code
    )
    return job.model_copy(update={"datasets": datasets})


@contextmanager
def recipe_of(job: Job) -> Iterator[Recipe[Any]]:
    """Yield what the job measures, and end its processes afterwards."""
    if any(study.app for study in job.studies):
        with quickly():
            from fedcmi_flwr.apps.recipe import AppRecipe
        with closing(AppRecipe(job)) as recipe:
            yield recipe
        return
    with quickly():
        from fedcmi_flwr.engines.model_recipe import ModelRecipe
        from fedcmi_flwr.sampling.catalog import Catalog
    yield ModelRecipe(Catalog(job.datasets))


def launch(job: Job, listener: Listener) -> Path | FarLedger:
    """Train what the job's ledger lacks. With real nodes, the ServerApp plans and trains it."""
    if job.options.superlink:
        from fedcmi_flwr.engines.deployment import deploy

        return deploy(job, listener)
    with recipe_of(job) as recipe:
        return runner.run_job(recipe, job, listener)


def dry_run(job: Job, listener: Listener) -> str:
    """Check the job, and describe what it would cost."""
    if job.options.superlink:
        raise InputError("--dry-run times the work on this machine, which has no node's data")
    with recipe_of(job) as recipe:
        return runner.estimate_job(recipe, job, listener)


def images_of(ledger: Path) -> "Images":
    """Make a function that fetches a ledger's records as images, from its data."""
    from fedcmi_flwr.sampling.catalog import Catalog

    catalog, datasets = Catalog(), []
    for point in Ledger(ledger).manifest.points:
        study = Study.model_validate(point.study)
        dataset = catalog.population(study).dataset
        if dataset.hash != point.facts.data_hash:
            raise InputError(f"--data: {study.data.source} is not what the ledger was trained on")
        if dataset.image_shape is None:
            raise InputError(f"--data: the records of {study.data.source} are not images")
        datasets.append((dataset.x, dataset.image_shape))

    def fetch(point: int, records: Sequence[int]) -> NDArray[Any]:
        x, shape = datasets[point]
        return x[list(records)].reshape(-1, *shape)

    return fetch
