"""A study as frozen, validated values. `docs/study.md` explains every key."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import Field, JsonValue, model_validator

from fedcmi_flwr.helpers.nesting import dig
from fedcmi_flwr.study.data_keys import SOURCES_WITHOUT_CLIENTS, DataKeys
from fedcmi_flwr.study.traits import Count, Key, Pair, Positive, Section, Share, only_with


def is_embedding_file(embedding: str) -> bool:
    return embedding.lower().endswith(".npy")


def is_reference(name: object) -> bool:
    """Whether a key's value names users' code, as `file.py:build` or `module:build`."""
    return isinstance(name, str) and ":" in name


SIZED = Key(
    applies=lambda study: study.design.is_supersample or not study.population.is_pool,
    needs="a design that draws clients. This one takes all of a pool's, with all their records",
)
POOLS = only_with("population.partition", "natural", "semantic")
SEMANTIC = only_with("population.partition", "semantic")
PRIVATE = only_with("privacy.level", "record", "client")
BUILT_IN_MODELS = ("linear", "mlp", "mnist-cnn", "cifar-cnn", "char-lstm")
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


class PopulationKeys(Section):
    partition: Literal["iid", "shards", "classes", "dirichlet", "natural", "semantic"]
    clients: Annotated[Count, SIZED] = 20
    samples: Annotated[Count, SIZED] = 20
    min_records: Annotated[Annotated[int, Field(ge=2)] | None, POOLS] = None
    independent: Annotated[bool, replace(POOLS, identity=False)] = False
    alpha: Annotated[Positive, only_with("population.partition", "dirichlet")] = 0.5
    pool: Annotated[int, Field(ge=2), SEMANTIC] = 100
    embedding: Annotated[
        str,
        replace(
            SEMANTIC,
            kind="path",
            is_name=lambda value: not is_embedding_file(value),
            choices=("pca",),
        ),
    ] = "pca"
    dimensions: Annotated[Count, SEMANTIC] = 32
    clustering: Annotated[Literal["kmeans", "gmm"], SEMANTIC] = "kmeans"

    @property
    def is_pool(self) -> bool:
        """Whether draws choose among fixed clients, instead of making new ones."""
        return self.partition in ("natural", "semantic")


class DesignKeys(Section):
    kind: Literal["fresh", "mirror", "paper", "audit", "split", "crossval"]
    runs: Annotated[
        Count,
        Key(
            identity=False,
            applies=lambda study: study.design.kind not in ("paper", "crossval"),
            needs="another design.kind: `paper` has design.draws times design.repeats runs, and "
            "`crossval` has design.blocks",
        ),
    ]
    draws: Annotated[Count, only_with("design.kind", "paper", identity=False)] = 3
    repeats: Annotated[Count, only_with("design.kind", "paper")] = 15
    unseen: Annotated[Share, only_with("design.kind", "split")] = 0.2
    holdout: Annotated[Share, only_with("design.kind", "split")] = 0.2
    blocks: Annotated[Count, only_with("design.kind", "crossval", identity=False)] = 1
    margin: Annotated[Positive | None, Key(identity=False)] = None
    max_runs: Annotated[
        Count,
        Key(
            identity=False,
            applies=lambda study: study.design.margin is not None,
            needs="a design.margin",
        ),
    ] = 512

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
        return self.kind in ("fresh", "mirror", "paper", "audit")


class ModelKeys(Section):
    name: Annotated[str, Key("code", choices=BUILT_IN_MODELS)] = "mlp"
    hidden: Annotated[list[Count], only_with("model.name", "mlp", "char-lstm")] = [64]
    options: dict[str, JsonValue] = {}
    losses: Annotated[str | None, Key("code")] = None
    personal: list[str] = []

    @model_validator(mode="after")
    def _names_a_function(self) -> Self:
        if self.losses is not None and not is_reference(self.losses):
            raise ValueError("model.losses is a function of yours, as file.py:function")
        return self


class OptimizerKeys(Section):
    name: Annotated[str, Key("code", choices=("SGD",))] = "SGD"
    options: dict[str, JsonValue] = {}


class MethodKeys(Section):
    name: Annotated[str, Key("code", choices=("sgd", "scaffold", "sam"))] = "sgd"
    options: dict[str, JsonValue] = {}


class StrategyKeys(Section):
    name: Annotated[str, Key("code")] = "fedavg"
    options: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _which_fedavg(cls, keys: Any) -> Any:
        """In any letter case it is our own "fedavg", unless it has options for Flower's class."""
        if isinstance(keys, dict) and str(keys.get("name", "fedavg")).lower() == "fedavg":
            return keys | {"name": "FedAvg" if keys.get("options") else "fedavg"}
        return keys


class TrainKeys(Section):
    rounds: Count = 40
    epochs: Count = 5
    batch_size: Literal["full"] | Count = "full"
    lr: Annotated[float, Field(ge=0)] = 0.1
    lr_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    lr_decay_every: Annotated[
        Count, Key(applies=lambda study: study.train.lr_decay < 1, needs="a train.lr_decay below 1")
    ] = 1
    clip: Annotated[Positive | None, OUR_STEPS] = None
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    centralized: bool = False
    alone: bool = False
    augment: Annotated[bool, only_with("model.name", "cifar-cnn")] = True
    precision: Annotated[
        Literal["float32", "bfloat16"],
        Key(
            applies=lambda study: study.train.precision == "float32" or study.autocasts,
            needs="a built-in method, a model other than linear and mlp, and no record privacy",
        ),
    ] = "float32"
    diverged_above: Annotated[float, Field(gt=1), Key(identity=False)] = 10.0

    def rate(self, round_: int, lr: float | None = None) -> float:
        """The learning rate in a round, counted from 1, when it starts at `lr` or else our own."""
        decays = (round_ - 1) // self.lr_decay_every
        return (self.lr if lr is None else lr) * self.lr_decay**decays

    def poisson_batches(self, size: int) -> tuple[float, int]:
        """Under record-level privacy: a record's chance to be in a batch, and a round's steps."""
        per_epoch = 1 if self.batch_size == "full" else math.ceil(size / self.batch_size)
        return 1 / per_epoch, per_epoch * self.epochs


class PrivacyKeys(Section):
    level: Literal["none", "record", "client"] = "none"
    noise: Annotated[Positive, PRIVATE] = 1.0
    clip: Annotated[Positive, PRIVATE] = 1.0
    delta: Annotated[Share, replace(PRIVATE, identity=False)] = 1e-5


class EvaluateKeys(Section):
    count: Count = 10
    loss_range: Annotated[Pair | None, Key(identity=False)] = None
    ranges: Annotated[dict[str, Pair], Key(identity=False)] = {}
    adapt: Annotated[Annotated[int, Field(ge=0)] | str | None, Key("code")] = None
    # None until it is declared. [] says that lower is better for every loss.
    higher_is_better: Annotated[
        list[str] | None,
        Key(identity=False, applies=lambda study: bool(study.model.losses), needs="model.losses"),
    ] = None
    scores: bool = False
    weights: Annotated[Literal["none", "first", "all"], Key(identity=False)] = "none"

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


class Study(Section):
    """A study with its sweeps applied: everything that decides one point's losses."""

    seed: Annotated[int, Field(ge=0)] = 0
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
    # No key, but filled in as the study is read. See `gives`.
    given: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, keys: dict[str, Any]) -> dict[str, Any]:
        data, population, design = (keys.get(name, {}) for name in ("data", "population", "design"))
        if not all(isinstance(table, dict) for table in (data, population, design)):
            return keys
        synthetic = data.get("source", "digits") in SOURCES_WITHOUT_CLIENTS
        population = {"partition": "shards" if synthetic else "natural", **population}
        # Mirrored pairs cancel natural clients' own difficulty, for about a tenth of the runs.
        design = {"kind": "mirror" if population["partition"] == "natural" else "fresh", **design}
        return {**keys, "population": population, "design": design}

    @model_validator(mode="after")
    def _compatible(self) -> Self:
        own_rule = self.train.centralized or self.privacy.level == "client"
        if self.strategy.name != "fedavg" and own_rule:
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
            "strategy.name": self.strategy.name != "fedavg",
            "train.centralized": self.train.centralized,
            "train.fraction": self.train.fraction < 1,
            "privacy.level": self.privacy.level != "none",
            "evaluate.weights": self.evaluate.weights != "none",
            "model.personal or evaluate.adapt": self.scored != "shared",
        }
        for key in (key for key, is_given in together.items() if is_given and self.train.alone):
            raise ValueError(f"{key} has no meaning with train.alone, where clients share nothing")
        if self.evaluate.scores and (self.model.losses or not self.data.has_labels):
            raise ValueError("evaluate.scores needs a label and the usual losses, not model.losses")
        return self

    def gives(self, key: str) -> bool:
        """Return whether a key of `[train]` or `[optimizer]` was written, and is no mere default.

        It is kept only where a user's function trains or adapts, whose own defaults then stand.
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
        """A dotted key's value, as the study file would have it."""
        return dig(self.model_dump(include={key.partition(".")[0]}), key)

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy with some keys of some sections replaced, unchecked."""
        new = {name: getattr(self, name).model_copy(update=own) for name, own in sections.items()}
        return self.model_copy(update=new)


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Key]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _keys(field.annotation, f"{name}.")
        elif prefix + name != "given":
            key = next((trait for trait in field.metadata if isinstance(trait, Key)), Key())
            choices = (*key.choices, *_literals(field.annotation))
            default = None if field.is_required() else field.default
            yield prefix + name, replace(key, choices=choices, default=default)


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
    study: Study


class Panel(Section):
    """Some keys with their points by position, such as those that a `[[sweep]]` table varies."""

    keys: list[str]
    points: list[int]
