"""The whole config. Every recipe reads the same one, so a chain of jobs shares its overrides."""

import copy
import functools
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.folders import files_of
from megatron_ext.drafting.config import DraftConfig, EvalConfig, ExportConfig
from megatron_ext.errors import require, require_choice
from megatron_ext.features.config import FeaturesConfig
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.methods import METHODS
from megatron_ext.monitoring.config import LogConfig
from megatron_ext.parallel.config import OptimizerConfig, ParallelConfig, PrecisionConfig, require_compatible
from megatron_ext.serving.config import EngineConfig, SpeedupConfig
from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.target.config import TargetConfig
from megatron_ext.training.config import CheckpointConfig, TrainConfig

METHOD_KEYS = ("draft.loss", "draft.depth_decay", "draft.vocab_size", "draft.freeze_head")
"""Their defaults depend on `draft.method`."""
OPEN_KEYS = ("output_dir", *METHOD_KEYS)
"""These are open until the user sets them, as is any key that is null."""


class Filled(NamedTuple):
    """An open setting's value, and where that came from."""

    value: Any
    source: str


def _plain_defaults() -> dict[str, Filled]:
    draft = {key: getattr(DraftConfig, key.removeprefix("draft.")) for key in METHOD_KEYS}
    return {key: Filled(value, "the default") for key, value in {"output_dir": Config.output_dir, **draft}.items()}


@dataclass
class Config:
    """Every setting of a run, by section. docs/configuration.md explains each key."""

    output_dir: str = "outputs/eagle3"
    dry_run: bool = False
    recipe: Any = "train"
    target: TargetConfig = field(default_factory=TargetConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    data: DataConfig = field(default_factory=DataConfig)
    generate: GenerateConfig = field(default_factory=GenerateConfig)
    features: FeaturesConfig = field(default_factory=FeaturesConfig)
    draft: DraftConfig = field(default_factory=DraftConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    export: ExportConfig = field(default_factory=ExportConfig)
    speedup: SpeedupConfig = field(default_factory=SpeedupConfig)
    log: LogConfig = field(default_factory=LogConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    filled: dict[str, Filled] = field(default_factory=_plain_defaults, metadata={"omegaconf_ignore": True})
    """No setting, but a record of those that the user left open."""

    def __post_init__(self) -> None:
        require(self.output_dir, "output_dir is empty. Name a folder for the run.")
        require_choice("draft.method", self.draft.method, list(METHODS))
        require_compatible(self.parallel, self.precision)
        self.prompt_sources()

    def get(self, key: str) -> Any:
        return functools.reduce(getattr, key.split("."), self)

    def is_open(self, key: str) -> bool:
        """A script that changes a filled value has set it."""
        if key in self.filled:
            return self.filled[key].value == self.get(key)
        return key not in OPEN_KEYS and self.get(key) is None

    def fill(self, values: dict[str, Any], source: str, overrule: bool = False) -> "Config":
        """A copy in which those of these keys that are open have these values."""
        config = copy.deepcopy(self)
        for key, value in values.items():
            if overrule or self.is_open(key):
                section, _, name = key.rpartition(".")
                setattr(config.get(section) if section else config, name, value)
                config.filled[key] = Filled(value, source)
        config.draft.__post_init__()
        return config

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "filled"}

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def cache_folder(self) -> Path:
        return Path(self.data.cache_dir or self.folder / "cache").expanduser()

    @property
    def digests_folder(self) -> Path:
        return self.cache_folder / "digests"

    @property
    def features_folder(self) -> Path:
        return Path(self.features.dir or self.folder / "features").expanduser()

    @property
    def generated_file(self) -> Path:
        return Path(self.generate.output or self.folder / "conversations.jsonl").expanduser()

    def prompt_sources(self) -> list[Source]:
        return self.data.sources("generate.prompts", self.generate.prompts, self.data.split)

    @property
    def trains_on_generated(self) -> bool:
        return not self.data.train or self.data.train == self.generate.output

    def given_sources(self) -> list[Source]:
        """What `generate` answers, or else what is trained on as it is. None, if the target writes its own prompts."""
        return self.prompt_sources() or ([] if self.trains_on_generated else self.data.train_sources())

    def training_sources(self) -> list[Source]:
        return [Source(str(self.generated_file))] if self.trains_on_generated else self.data.train_sources()

    def check(self, recipe: str) -> None:
        """Refuses what `recipe` can't run with, as far as that is known without reading a file."""
        for section in (*vars(self).values(), self):  # A script may have changed them since they were built.
            if is_dataclass(section):
                section.__post_init__()  # type: ignore[union-attr]
        require(
            self.target.name or recipe in ("export", "preflight"),
            "target.name is not set. Give a hub id or a folder, as in target.name=Qwen/Qwen3-8B.",
        )
        require(
            not self.dry_run or recipe == "train",
            f"{recipe} has no dry run. Remove dry_run=true, which is for train and submit.",
        )
        require(
            recipe not in ("evaluate", "measure_speedup") or self.data.eval,
            "data.eval is not set. Give the prompts to evaluate on, as in data.eval=bundled:eval.",
        )
        require(
            recipe != "measure_speedup" or self.engine.python,
            "engine.python is not set. Name the Python of an install of vLLM, which is what is timed.",
        )
        require(
            recipe != "train" or not self.train.patience or (self.data.eval and self.eval.every),
            "train.patience counts evaluations during training. Set data.eval and eval.every, or train.patience=null.",
        )
        require(
            not (self.target.shard and (self.engine.python or self.features.server)),
            "target.shard=true splits a target that the ranks load, and here vLLM runs it. Set target.shard=false.",
        )
        require(
            self.trains_on_generated
            or not self.generate.prompts
            or recipe not in ("train", "prepare_data", "cache_features"),
            "Both data.train and generate.prompts are set. Keep data.train to train on its answers as they are, "
            "or generate.prompts to train on the target's.",
        )

    def inputs(self, recipe: str) -> list[tuple[str, Path]]:
        """The files and data folders here that `recipe` reads, each after its key. Raises if data is missing."""
        sources = {}
        if recipe in ("train", "prepare_data", "generate", "cache_features"):
            sources["generate.prompts" if self.generate.prompts else "data.train"] = self.given_sources()
        if recipe in ("train", "prepare_data", "evaluate", "measure_speedup"):
            sources["data.eval"] = self.data.eval_sources()
        inputs = [
            (key, path)
            for key, listed in sources.items()
            for source in listed
            for path in [Path(source.path).expanduser(), *files_of(source)]
        ]
        models = {"target.name": self.target.name, "draft.path": self.draft.path, "eval.baseline": self.eval.baseline}
        for key, name in models.items():
            inputs += [(key, Path(name).expanduser() / file) for file in ("config.json", "model.safetensors") if name]
        if self.data.chat_template:
            inputs.append(("data.chat_template", Path(self.data.chat_template).expanduser()))
        return inputs
