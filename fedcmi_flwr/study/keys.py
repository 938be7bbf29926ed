"""A study's keys, as frozen and validated values.

A key is one field: its type, its `Key` traits, its default, and a docstring for the manual. A table
is a `Section` that `Study` has as a field. `KEYS` follows from these, and all else from `KEYS`.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import Field, JsonValue, model_validator

from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.study.data_keys import SOURCES_WITHOUT_CLIENTS, DataKeys
from fedcmi_flwr.study.defaults import LBFGS, is_table
from fedcmi_flwr.study.traits import Count, Key, Pair, Positive, Section, Share, only_with


def is_embedding_file(embedding: str) -> bool:
    return embedding.lower().endswith(".npy")


def is_reference(name: object) -> bool:
    """Whether a key's value names users' code, as `file.py:build` or `module:build`."""
    return isinstance(name, str) and ":" in name


NO_KEYS = {"given", "finds_rate", "population.part"}
MOST_RUNS = 100_000  # at one point
FLOAT32_MAX = 3.4e38

SIZED = Key(
    most=10**9,
    applies=lambda study: study.design.is_supersample or not study.population.is_pool,
    needs="a design that draws clients. This one takes all of a pool's, with all their records",
)
POOLS = only_with("population.partition", "natural", "semantic")
SEMANTIC = only_with("population.partition", "semantic")
PRIVATE = only_with("privacy.level", "record", "client")
TUNES = Key(applies=lambda study: study.population.part != "all", needs="a [tune] table")
BUILT_IN_MODELS = ("linear", "mlp", "mnist-cnn", "cifar-cnn", "char-lstm")
# An app brings its own data, model and training, so its study has only keys that start so.
FOR_APPS = (
    *("seed", "app.", "design.", "compare.", "population.pilot"),
    *("population.clients", "population.samples", "population.independent"),
    *("evaluate.count", "evaluate.higher_is_better", "evaluate.ranges"),
)
OUR_STEPS = Key(
    applies=lambda study: (
        not is_reference(study.method.name) or (type(study.adapt) is int and study.adapt > 0)
    ),
    needs="a built-in method.name. Your own function takes its own steps",
)

_NO_MARGIN = {
    "paper": 'its few draws are there to reproduce the paper. Use design.kind = "fresh".',
    "audit": "its tests hold only for a run count that is fixed beforehand. Set design.runs.",
    "crossval": "more blocks do not narrow its intervals beyond the pool; only more clients do. "
    'For the gaps of the pool itself, use design.kind = "split".',
}


class AppKeys(Section):
    path: Annotated[str, Key("path", identity=False)] = "."
    """The folder of a Flower app, whose pyproject.toml has `[tool.flwr.app]`."""
    partitions: Annotated[Annotated[int, Field(ge=3)] | None, Key(most=10**6)] = None
    """The number of clients in the app's federation. By default it is the app's `num-supernodes`,
    or else 10."""
    config: dict[str, JsonValue] = {}
    """Values that replace those of the app's run config, such as `{ num-server-rounds = 5 }`."""
    data: str | None = None
    """The app's function that returns a client's training and test data, as
    `pkg/task.py:load_data`. By default it is the ClientApp's `load_data`."""


class PopulationKeys(Section):
    partition: Literal["iid", "shards", "classes", "dirichlet", "natural", "semantic"]
    """How clients are made. "natural" takes those that the data names, and "semantic" clusters the
    records. The others make new clients for each draw: at random ("iid"), from two shards of sorted
    labels ("shards"), from two labels ("classes"), or with a random mix of labels ("dirichlet").
    The default is "shards" for a built-in source without clients, and otherwise "natural"."""
    clients: Annotated[Count, SIZED] = 20
    """K, the number of clients that take part in a run. As many again never do."""
    samples: Annotated[Count, SIZED] = 20
    """n, the number of records that each client trains on. As many again are held out."""
    min_records: Annotated[Annotated[int, Field(ge=2)] | None, POOLS] = None
    """Clients with fewer records are left out. By default it is twice the study's largest
    `population.samples`, or 2 for a design that uses all the records."""
    independent: Annotated[bool, replace(POOLS, identity=False)] = False
    """Declares that the clients are a random sample of those that matter, which allows a
    certificate."""
    alpha: Annotated[Positive, only_with("population.partition", "dirichlet", most=1e300)] = 0.5
    """The mean concentration of a label. A lower one makes clients more unlike."""
    pool: Annotated[int, Field(ge=2), SEMANTIC] = 100
    """The number of semantic clients to make."""
    embedding: Annotated[
        str,
        replace(
            SEMANTIC,
            kind="path",
            is_name=lambda value: not is_embedding_file(value),
            choices=("pca",),
        ),
    ] = "pca"
    """What records are clustered by: their inputs ("pca"), the features of a pretrained network
    ("timm:NAME"), or a .npy file with one row for each record."""
    dimensions: Annotated[Count, SEMANTIC] = 32
    """The number of the embedding's principal components that are kept."""
    clustering: Annotated[Literal["kmeans", "gmm"], SEMANTIC] = "kmeans"
    """Clusters of equal size ("kmeans"), or Yuan et al.'s Gaussian mixtures ("gmm")."""
    pilot: Annotated[Share, TUNES] = 0.25
    """The share of the clients that is set aside for the pilot runs of `[tune]`, and never
    measured. Where each draw makes new clients, it is a share of the records."""
    # This is no key. With `[tune]`, a study has one of the two parts that `pilot` makes.
    part: Literal["all", "pilot", "measured"] = "all"

    @property
    def is_pool(self) -> bool:
        """Whether draws choose among fixed clients, instead of making new ones."""
        return self.partition in ("natural", "semantic")


class DesignKeys(Section):
    kind: Literal["fresh", "mirror", "paper", "audit", "split", "crossval"]
    """How runs differ. "fresh" draws new clients and records for each run, and "mirror" also trains
    each draw with the other half of its clients. "paper" reproduces the CMI paper, and "audit"
    repeats one draw to find who leaks. "split" and "crossval" use every client and record, and give
    gaps but no bounds. For fixed clients the default is "crossval", unless the study gives K, n,
    runs, a margin or privacy. Then it is "mirror" for natural clients. Otherwise it is "fresh"."""
    runs: Annotated[
        Count,
        Key(
            identity=False,
            sweepable=False,
            most=MOST_RUNS,
            applies=lambda study: study.design.kind not in ("paper", "crossval"),
            needs="another design.kind: `paper` has design.draws times design.repeats runs, and "
            "`crossval` has design.blocks",
        ),
    ]
    """The number of trainings at each point. The default is 16, or 128 for an audit."""
    draws: Annotated[Count, only_with("design.kind", "paper", identity=False, sweepable=False)] = 3
    """The number of draws, each with one choice of participants."""
    repeats: Annotated[Count, only_with("design.kind", "paper")] = 15
    """The number of runs on each draw, each with its own choice of training records."""
    unseen: Annotated[Share, only_with("design.kind", "split")] = 0.2
    """The share of the clients that takes no part in a run."""
    holdout: Annotated[Share, only_with("design.kind", "split")] = 0.2
    """The share of each client's records that is held out."""
    blocks: Annotated[
        Count, only_with("design.kind", "crossval", identity=False, sweepable=False, most=2000)
    ] = 1
    """How many times the whole cross-validation is repeated, with new folds."""
    margin: Annotated[Positive | None, Key(identity=False, sweepable=False)] = None
    """Adds runs until the intervals of both gaps have at most this half-width. With
    `compare.baseline`, it is for the paired differences instead."""
    max_runs: Annotated[
        Count,
        Key(
            identity=False,
            sweepable=False,
            most=MOST_RUNS,
            applies=lambda study: study.design.margin is not None,
            needs="a design.margin",
        ),
    ] = 512
    """The most runs that `design.margin` may train at a point."""
    pilot_runs: Annotated[Count, replace(TUNES, most=MOST_RUNS)] = 4
    """The number of pilot runs for each combination of the values in `[tune]`."""

    @model_validator(mode="before")
    @classmethod
    def _default_runs(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            return {"runs": 128 if keys.get("kind") == "audit" else 16, **keys}
        return keys

    @model_validator(mode="after")
    def _whole_pairs(self) -> Self:
        if self.kind == "mirror" and self.runs % 2:
            raise ValueError("design.runs must be even: `mirror` trains each draw twice")
        return self

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.margin and self.kind in _NO_MARGIN:
            raise ValueError(f"design.margin does not suit `{self.kind}`: {_NO_MARGIN[self.kind]}")
        if self.margin and self.max_runs < self.runs:
            raise ValueError(
                f"design.max_runs ({self.max_runs}) is below design.runs ({self.runs}), which is "
                "the least that design.margin trains. Change one of them."
            )
        return self

    @property
    def most_runs(self) -> int:
        """design.runs, or under a margin the most that it may train, in whole draws."""
        odd = self.max_runs % 2 if self.kind == "mirror" else 0
        return self.max_runs - odd if self.margin else self.runs

    @property
    def is_supersample(self) -> bool:
        """Whether runs seat K pairs of clients with n pairs of records, instead of everything."""
        return self.kind not in ("split", "crossval", "all")


class ModelKeys(Section):
    name: Annotated[str, Key("code", choices=BUILT_IN_MODELS)] = "mlp"
    """A built-in model, or your class or function as `file.py:name` or `module:name`. For a table
    the default is "linear"."""
    hidden: Annotated[list[Count], only_with("model.name", "mlp", "char-lstm", most=10**8)] = [64]
    """The width of each hidden layer."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for your class or function."""
    losses: Annotated[str | None, Key("code")] = None
    """Your function that gives each record's losses, as `file.py:function`."""
    personal: list[str] = []
    """Patterns of the tensors that each client keeps to itself, such as `["head.*"]`."""

    @model_validator(mode="after")
    def _names_a_function(self) -> Self:
        if self.losses is not None and not is_reference(self.losses):
            raise ValueError("model.losses is a function of yours, as file.py:function")
        return self


class OptimizerKeys(Section):
    name: Annotated[str, Key("code", choices=("SGD",))] = "SGD"
    """A class of `torch.optim`, or your function as `file.py:function`."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the optimizer, such as `{ momentum = 0.9 }`."""


class MethodKeys(Section):
    name: Annotated[str, Key("code", choices=("sgd", "scaffold", "sam"))] = "sgd"
    """How a client trains: a built-in method, or your function as `file.py:function`."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the method."""


class StrategyKeys(Section):
    name: Annotated[str, Key("code", choices=(LBFGS,))] = "fedavg"
    """How the server combines updates: "fedavg", one of Flower's classes such as "FedProx", or your
    own as `file.py:name`. "lbfgs" fits a linear model with the L2 `penalty` of its options: 1, or
    a thirtieth of the inputs if that is more. It is the default for a table whose study gives no
    model and no way of training."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the strategy."""

    @property
    def is_flowers(self) -> bool:
        """Whether it is a Flower strategy, and not an aggregator of ours."""
        return self.name not in ("fedavg", LBFGS)

    @model_validator(mode="after")
    def _known_options(self) -> Self:
        penalty = self.options.get("penalty", 1)
        is_valid = isinstance(penalty, int | float) and penalty >= 0
        if self.name == LBFGS and not (is_valid and self.options.keys() <= {"penalty"}):
            raise ValueError(f'strategy.options: "{LBFGS}" takes only a penalty of at least 0')
        return self

    @model_validator(mode="before")
    @classmethod
    def _which_fedavg(cls, keys: Any) -> Any:
        """Take "fedavg" in any letter case for ours, unless it has options for Flower's class."""
        if isinstance(keys, dict) and str(keys.get("name", "fedavg")).lower() == "fedavg":
            return keys | {"name": "FedAvg" if keys.get("options") else "fedavg"}
        return keys


class TrainKeys(Section):
    rounds: Annotated[Count, Key(most=10**6)] = 40
    """The number of rounds in a run."""
    epochs: Annotated[Count, Key(most=10**6)] = 5
    """The number of passes over a client's records in a round."""
    batch_size: Literal["full"] | Count = "full"
    """The number of records in a batch. A last batch of one record joins the one before."""
    lr: Annotated[float, Field(ge=0), Key(most=FLOAT32_MAX)] = 0.1
    """The clients' learning rate. By default it is the optimizer's own, or for SGD 0.1, and lower
    if that is unstable. For a linear model it is the largest that cannot diverge."""
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The factor that multiplies the learning rate after every `train.lr_decay_every` rounds."""
    lr_decay_every: Annotated[
        Count, Key(applies=lambda study: study.train.lr_decay < 1, needs="a train.lr_decay below 1")
    ] = 1
    """The number of rounds between decays of the learning rate."""
    clip: Annotated[Positive | None, OUR_STEPS] = None
    """The largest norm of a step's gradient."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the participating clients that trains in a round."""
    centralized: bool = False
    """Trains the centralized baseline: the same training records, pooled as one client."""
    alone: bool = False
    """Trains the local-only baseline: each participant trains by itself, and is scored on its own
    model. Nothing is measured on unseen clients."""
    augment: Annotated[bool, only_with("model.name", "cifar-cnn")] = True
    """Whether training images get a random crop, flip, brightness and contrast."""
    precision: Annotated[
        Literal["float32", "bfloat16"],
        Key(
            applies=lambda study: study.train.precision == "float32" or study.autocasts,
            needs="a built-in method, a model other than linear and mlp, and no record privacy",
        ),
    ] = "float32"
    """The number format of the forward pass in training."""
    diverged_above: Annotated[float, Field(gt=1), Key(identity=False)] = 10.0
    """A run has diverged if its last training loss is this many times that of the untrained model,
    or that of guessing if it is higher. Raising this trains nothing again."""

    def rate(self, round_: int, lr: float | None = None) -> float:
        """Return the learning rate in a round, counted from 1. `lr` replaces the initial rate."""
        decays = (round_ - 1) // self.lr_decay_every
        return (self.lr if lr is None else lr) * self.lr_decay**decays

    def poisson_batches(self, size: int) -> tuple[float, int]:
        """Return DP-SGD's sampling probability and steps a round, for a client of this size."""
        per_epoch = 1 if self.batch_size == "full" else math.ceil(size / self.batch_size)
        return 1 / per_epoch, per_epoch * self.epochs


class PrivacyKeys(Section):
    level: Literal["none", "record", "client"] = "none"
    """Trains with differential privacy for each record (DP-SGD) or for each client."""
    # With less noise, epsilon overflows.
    noise: Annotated[float, Field(ge=1e-140), replace(PRIVATE, most=FLOAT32_MAX)] = 1.0
    """The noise multiplier: the standard deviation of the noise, over `privacy.clip`."""
    clip: Annotated[Positive, replace(PRIVATE, most=FLOAT32_MAX)] = 1.0
    """The largest norm of one record's gradient, or of one client's update."""
    delta: Annotated[Share, replace(PRIVATE, identity=False)] = 1e-5
    """The delta at which epsilon is reported."""


class EvaluateKeys(Section):
    count: Count = 10
    """The number of evenly spaced rounds whose losses are stored, the last among them."""
    loss_range: Annotated[Pair | None, Key(identity=False)] = None
    """The `[lowest, highest]` of the training loss, which most bounds need. Nothing is clipped."""
    ranges: Annotated[dict[str, Pair], Key(identity=False)] = {}
    """The `[lowest, highest]` of any loss, by its name."""
    adapt: Annotated[Annotated[int, Field(ge=0)] | str | None, Key("code", most=10**6)] = None
    """The number of epochs for which each client fine-tunes before it is scored, or your function
    as `file.py:function`. By default it is `train.epochs` with personal tensors, and otherwise
    0."""
    higher_is_better: Annotated[
        list[str] | None,
        Key(
            identity=False,
            applies=lambda study: bool(study.model.losses or study.app),
            needs="model.losses or an app",
        ),
    ] = None
    """The names of your losses in which higher is better, such as an accuracy. `[]` declares that
    lower is better in all."""
    scores: bool = False
    """Stores each record's scores and label, for AUC and calibration. It is on by default for a
    table that is cross-validated or has no model."""
    weights: Annotated[Literal["none", "first", "all"], Key(identity=False)] = "none"
    """Which runs' final models are kept."""

    def keeps_weights(self, run: int) -> bool:
        return self.weights == "all" or (self.weights == "first" and run == 0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        ranges = {f"ranges.{name}": pair for name, pair in self.ranges.items()}
        for name, pair in {"loss_range": self.loss_range, **ranges}.items():
            if pair and pair[0] >= pair[1]:
                raise ValueError(f"evaluate.{name} is [lowest, highest]")
        if isinstance(self.adapt, str) and not is_reference(self.adapt):
            raise ValueError("evaluate.adapt is a number of epochs, or file.py:function")
        return self


class CompareKeys(Section):
    baseline: Annotated[
        Annotated[int, Field(ge=0)] | None, Key(identity=False, sweepable=False)
    ] = None
    """The point that every other is compared with, counted from 0. By default each is compared
    with the earlier point that is most like it."""


class Study(Section):
    """A study with its sweeps applied: everything that decides one point's losses."""

    seed: Annotated[int, Field(ge=0)] = 0
    """Decides every draw, initial weight and batch."""
    app: AppKeys | None = None
    data: DataKeys = DataKeys()
    population: PopulationKeys
    design: DesignKeys
    model: ModelKeys = ModelKeys()
    optimizer: OptimizerKeys = OptimizerKeys()
    method: MethodKeys = MethodKeys()
    strategy: StrategyKeys = StrategyKeys()
    train: TrainKeys = TrainKeys()
    privacy: PrivacyKeys = PrivacyKeys()
    evaluate: EvaluateKeys = EvaluateKeys()
    compare: CompareKeys = CompareKeys()
    # These are no keys, but are filled in as the study is read.
    given: list[str] = []  # see `gives`
    finds_rate: bool = False  # whether planning chooses train.lr

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, keys: dict[str, Any]) -> dict[str, Any]:
        tables = [keys.get(name, {}) for name in ("data", "population", "design", "evaluate")]
        if not all(isinstance(table, dict) for table in tables):
            return keys
        data, population, design, evaluate = tables
        is_app = keys.get("app") is not None
        synthetic = not is_app and data.get("source", "digits") in SOURCES_WITHOUT_CLIENTS
        population = {"partition": "shards" if synthetic else "natural", **population}
        # Mirrored pairs cancel natural clients' own difficulty, for about a tenth of the runs.
        kind = "mirror" if population["partition"] == "natural" else "fresh"
        is_sized = {*population, *design} & {"clients", "samples", "runs", "margin"}
        is_private = dig(keys, "privacy.level") not in (None, "none")  # which needs a supersample
        if population["partition"] in ("natural", "semantic") and not (is_sized or is_private):
            kind = "crossval"
        design = {"kind": kind, **design}
        if design["kind"] == "crossval" and is_table(keys) and not dig(keys, "model.losses"):
            evaluate = {"scores": True, **evaluate}
        return {**keys, "population": population, "design": design, "evaluate": evaluate}

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        has_aggregator = self.train.centralized or self.privacy.level == "client"
        if self.strategy.is_flowers and has_aggregator:
            raise ValueError(
                "strategy.name cannot be combined with train.centralized or client-level privacy"
            )
        if self.train.fraction < 1 and self.train.centralized:
            raise ValueError("train.fraction has no meaning with train.centralized")
        if self.privacy.level != "none" and (
            self.train.centralized or not self.design.is_supersample
        ):
            raise ValueError("privacy.level needs a federated run on a supersample")
        if self.privacy.level == "record" and self.method.name != "sgd":
            raise ValueError(
                'privacy.level = "record" clips and noises each step itself, which it cannot do '
                'inside another method.name. Use [optimizer] and model.losses, or level = "client".'
            )
        if self.privacy.level != "none" and self.evaluate.weights != "none":
            raise ValueError(
                "evaluate.weights: the noise of privacy.level follows from the study's seed, so "
                "the model would not be private"
            )
        if self.design.kind == "crossval" and not self.population.is_pool:
            raise ValueError(
                'design.kind = "crossval" needs fixed clients, as population.partition = "natural" '
                'or "semantic" gives. Where each draw makes new clients, use "fresh" or "split".'
            )
        if self.model.personal and self.train.centralized:
            raise ValueError("model.personal needs clients, and train.centralized pools them")
        together = {
            "strategy.name": self.strategy.is_flowers,
            "train.centralized": self.train.centralized,
            "train.fraction": self.train.fraction < 1,
            "privacy.level": self.privacy.level != "none",
            "evaluate.weights": self.evaluate.weights != "none",
            "model.personal or evaluate.adapt": self.scored != "shared",
        }
        for key, is_given in together.items():
            if is_given and self.train.alone:
                raise ValueError(f"{key} has no meaning with train.alone, which shares nothing")
        if self.evaluate.scores and (self.model.losses or not self.data.has_labels):
            raise ValueError("evaluate.scores needs a label and the usual losses, not model.losses")
        return self

    def gives(self, key: str) -> bool:
        """Return whether a key was written, where a user's code has a default that stands if not.

        That is known of `[train]` and `[optimizer]` if a user's function trains or adapts, and of
        `population.clients` and `population.samples` for an app.
        """
        return key in self.given

    @property
    def adapt(self) -> int | str:
        """How a client adapts before it is scored: for so many epochs, or by a user's function."""
        if self.evaluate.adapt is not None:
            return self.evaluate.adapt
        return self.train.epochs if self.model.personal else 0

    @property
    def runs_users_code(self) -> bool:
        code_keys = (name for name, key in KEYS.items() if key.kind == "code")
        return any(is_reference(self.value(name)) for name in code_keys)

    @property
    def autocasts(self) -> bool:
        dense = self.model.name in ("linear", "mlp")
        exact = dense or self.privacy.level == "record" or is_reference(self.method.name)
        return self.train.precision == "bfloat16" and not exact

    @property
    def scored(self) -> Literal["shared", "personal", "adapted"]:
        return "adapted" if self.adapt else "personal" if self.model.personal else "shared"

    @property
    def evaluated_rounds(self) -> list[int]:
        """Evenly spaced rounds whose losses are stored, the last among them."""
        rounds, count = self.train.rounds, min(self.evaluate.count, self.train.rounds)
        return [rounds * step // count for step in range(1, count + 1)]

    def value(self, key: str) -> Any:
        """Return a dotted key's value, as the study file would have it."""
        return dig(self.model_dump(include={key.partition(".")[0]}), key)

    def changed(self, **sections: dict[str, Any]) -> Self:
        """Return an unvalidated copy with some keys replaced, as in `changed(train={"lr": 1})`."""
        new = {name: getattr(self, name).model_copy(update=keys) for name, keys in sections.items()}
        return self.model_copy(update=new)


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Key]]:
    """Yield the dotted name and the traits of each key in a table and in those below it."""
    for name, field in section.model_fields.items():
        types = field.annotation, *get_args(field.annotation)  # a table may be optional
        if tables := [t for t in types if isinstance(t, type) and issubclass(t, Section)]:
            yield from _keys(tables[0], f"{prefix}{name}.")
        elif prefix + name not in NO_KEYS:
            key = next((trait for trait in field.metadata if isinstance(trait, Key)), Key())
            key = replace(
                key,
                applies=partial(_applies, prefix + name, key),
                choices=(*key.choices, *_literals(field.annotation)),
                default=None if field.is_required() else field.default,
                field=(section, name),
            )
            yield prefix + name, key


def _applies(name: str, key: Key, study: Study) -> bool:
    is_for_study = name.startswith(FOR_APPS) if study.app else not name.startswith("app.")
    return is_for_study and key.applies(study)


def _literals(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        if get_origin(annotation) is Literal:
            yield argument
        else:
            yield from _literals(argument)


KEYS = dict(_keys(Study))


class Point(Section):
    """One setting of a study's sweeps."""

    settings: dict[str, Any]
    study: Study  # until a point is tuned, its first candidate
    grid: dict[str, list[Any]] = {}  # the values to try, for each key that `[tune]` gives it
    candidates: list[Study] = []  # one for each of the grid's `combinations`

    @property
    def studies(self) -> list[Study]:
        """Every study that the point may come to be."""
        return self.candidates or [self.study]

    def mapped(self, change: Callable[[Study], Study]) -> Self:
        """Return the point with a change made to its study and to each candidate."""
        changed = {"study": change(self.study), "candidates": list(map(change, self.candidates))}
        return self.model_copy(update=changed)


class Panel(Section):
    """Some keys with their points by position, such as those that a `[[sweep]]` table varies."""

    keys: list[str]
    points: list[int]
