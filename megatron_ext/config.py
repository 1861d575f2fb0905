"""The whole config. Every recipe reads the same one, so a chain of jobs shares its overrides."""

import copy
import functools
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.reading.folders import files_of
from megatron_ext.drafting.config import DraftConfig
from megatron_ext.errors import require, require_choice
from megatron_ext.evaluation.config import EvalConfig
from megatron_ext.features.config import FeaturesConfig
from megatron_ext.generation.config import GenerateConfig
from megatron_ext.hardware.config import PlanConfig
from megatron_ext.methods import METHODS
from megatron_ext.monitoring.config import LogConfig, MonitorConfig
from megatron_ext.parallel.config import OptimizerConfig, ParallelConfig, PrecisionConfig, require_compatible
from megatron_ext.publishing.config import ExportConfig
from megatron_ext.refresh.config import RefreshConfig
from megatron_ext.sections import Section
from megatron_ext.serving.config import EngineConfig, ServeConfig, SpeedupConfig
from megatron_ext.slurm.config import SlurmConfig
from megatron_ext.target.config import TargetConfig
from megatron_ext.training.config import CheckpointConfig, TrainConfig

METHOD_KEYS = (
    *(f"draft.{key}" for key in ("loss", "depth_decay", "chain_top_k", "fc_norm", "norm_output", "attention_init")),
    *(f"optimizer.{key}" for key in ("name", "schedule", "warmup_fraction", "min_lr_ratio", "muon_balance")),
    "data.on_bad_record",
)
"""These keys' defaults depend only on `draft.method` and the recipe, and are filled when the config is loaded."""
RULED_KEYS = (
    *(f"data.{key}" for key in ("max_length", "held_out")),
    *(f"draft.{key}" for key in ("vocab_size", "loss_vocab_size", "freeze_head")),
    *(f"draft.{key}" for key in ("intermediate_size", "layers", "depth", "window")),
    *(f"train.{key}" for key in ("epochs", "global_batch_size")),
    *(f"optimizer.{key}" for key in ("lr", "head_lr", "muon_momentum", "muon_steps")),
    *(f"eval.{key}" for key in ("max_prompts", "max_new_tokens")),
)
"""These keys wait for a rule that looks at the target, the corpus and the budget."""
DEVICE_KEYS = ("train.micro_batch_tokens", "draft.chunk_rows")
"""These keys follow the device's memory. They change no gradient, so a resumed run chooses them again."""
OPEN_KEYS = ("output_dir", *METHOD_KEYS, *RULED_KEYS, *DEVICE_KEYS)
"""These keys are open until the user sets them, as is any other key that is null.

The dataclasses hold EAGLE-3's defaults for `METHOD_KEYS`. For the others they hold a placeholder until a rule runs.
"""
_PENDING = "a rule, once the target and the data are known"


class Filled(NamedTuple):
    """An open setting's value, and where that came from."""

    value: Any
    source: str


def _placeholders() -> dict[str, Filled]:
    bare = Config(filled={})
    return {key: Filled(bare.get(key), _PENDING) for key in OPEN_KEYS}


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
    refresh: RefreshConfig = field(default_factory=RefreshConfig)
    serve: ServeConfig = field(default_factory=ServeConfig)
    monitor: MonitorConfig = field(default_factory=MonitorConfig)
    speedup: SpeedupConfig = field(default_factory=SpeedupConfig)
    plan: PlanConfig = field(default_factory=PlanConfig)
    log: LogConfig = field(default_factory=LogConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    filled: dict[str, Filled] = field(default_factory=_placeholders, metadata={"omegaconf_ignore": True})
    """This is not a setting. It records the value and the source of each key that the user left open."""

    def __post_init__(self) -> None:
        require(self.output_dir, "output_dir is empty. Name a folder for the run.")
        require_choice("draft.method", self.draft.method, list(METHODS))
        require_compatible(self.parallel, self.precision)
        self.prompt_sources()

    def get(self, key: str) -> Any:
        return functools.reduce(getattr, key.split("."), self)

    def is_open(self, key: str) -> bool:
        """Returns True if the user left this key to us. A key that a script has assigned to is no longer open."""
        section, name = self.place_of(key)
        if key not in self.filled:
            return key not in OPEN_KEYS and self.get(key) is None
        was_assigned = isinstance(section, Section) and section.was_assigned(name)
        return self.filled[key].value == self.get(key) and not was_assigned

    def pending(self) -> list[str]:
        """Returns the open keys that nothing has filled yet."""
        return [key for key, filled in self.filled.items() if filled.source == _PENDING and self.is_open(key)]

    def fill(self, values: dict[str, Any], source: str, overrule: bool = False) -> "Config":
        """Returns a copy in which those of these keys that are open have these values."""
        return self.fill_each({key: Filled(value, source) for key, value in values.items()}, overrule)

    def fill_pending(self, values: dict[str, Filled]) -> "Config":
        """Like `fill_each`, but changes only the keys that are still pending."""
        return self.fill_each({key: values[key] for key in self.pending() if key in values})

    def fill_each(self, values: dict[str, Filled], overrule: bool = False) -> "Config":
        config = copy.deepcopy(self)
        for key, filled in values.items():
            if overrule or self.is_open(key):
                section, name = config.place_of(key)
                vars(section)[name], config.filled[key] = filled.value, filled
        config.draft.__post_init__()
        return config

    def sources(self) -> dict[str, str]:
        """Returns the source of each value that the user didn't set."""
        return {key: filled.source for key, filled in self.filled.items() if self.is_open(key)}

    def place_of(self, key: str) -> tuple[Any, str]:
        section, _, name = key.rpartition(".")
        return self.get(section) if section else self, name

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "filled"}

    def as_yaml(self) -> str:
        """Returns the config as YAML, followed by comments with the source of each value that the user didn't set."""
        sources = [f"# {key} is from {source}.\n" for key, source in self.sources().items()]
        return "".join([yaml.safe_dump(self.as_dict(), sort_keys=False, allow_unicode=True), *sources])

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
        """Returns True if the target writes some of the corpus, or all of it."""
        return bool(self.generate.prompts) or not self.answered_sources()

    def answered_sources(self) -> list[Source]:
        """Returns the sources that already have answers, and are trained on as they are."""
        return [] if self.data.train == self.generate.output else self.data.train_sources()

    def given_sources(self) -> list[Source]:
        """Returns the prompts for `generate`, or else the answered sources.

        It is empty if the target writes its own prompts.
        """
        return self.prompt_sources() or self.answered_sources()

    def training_sources(self) -> list[Source]:
        generated = [Source(str(self.generated_file))] if self.trains_on_generated else []
        return [*self.answered_sources(), *generated]

    def check(self, recipe: str) -> None:
        """Refuses what `recipe` can't run with, as far as that is known without reading a file."""
        for section in (*vars(self).values(), self):  # A script may have changed them since they were built.
            if is_dataclass(section):
                section.__post_init__()  # type: ignore[union-attr]
        require(
            self.target.name or recipe in ("export", "preflight", "rollback", "monitor"),
            "target.name is not set. Give a hub id or a folder, as in target.name=Qwen/Qwen3-8B.",
        )
        require(
            not self.dry_run or recipe in ("train", "refresh", "serve"),
            f"{recipe} has no dry run. Remove dry_run=true, which is for train, refresh, serve and submit.",
        )
        require(
            recipe != "monitor" or self.monitor.server,
            "monitor.server is not set. Give the server's address, as in monitor.server=http://127.0.0.1:8000.",
        )
        self.engine.require_no_reserved_flag(recipe)
        require(
            recipe != "serve" or self.engine.python or self.dry_run,
            "engine.python is not set. Name the Python of an install of vLLM, or print its command with dry_run=true.",
        )
        has_prompts = self.data.eval or self.data.held_out or "data.held_out" in self.pending()
        require(
            recipe != "measure_speedup" or self.engine.python,
            "engine.python is not set. Name the Python of an install of vLLM, which is what is timed.",
        )
        require(
            recipe != "train" or not self.train.patience or (has_prompts and self.eval.every),
            "train.patience counts evaluations during training. Set eval.every, and data.eval or data.held_out.",
        )
        require(
            not (self.target.shard and (self.engine.python or self.features.server)),
            "target.shard=true splits a target that the ranks load, and here vLLM runs it. Set target.shard=false.",
        )

        require(
            recipe != "measure_speedup" or not self.speedup.as_logged or self.data.train or self.data.eval,
            "speedup.as_logged=true sends logged requests again. Give the logs as data.train.",
        )
        if recipe == "refresh":
            self._check_refresh()

    def _check_refresh(self) -> None:
        logs = [*self.data.train_sources(), *self.prompt_sources()]
        require(logs or self.data.train is None, "data.train is empty. Leave it out to read the logs that serve wrote.")
        require(
            all(log.weight == 1 for log in logs), "refresh takes the traffic as it comes. Remove the logs' weights."
        )
        require(not self.generate.output, "refresh keeps the target's answers in its home. Remove generate.output.")
        require(
            self.data.held_out or self.is_open("data.held_out"),
            "refresh judges a draft on held-out conversations. Set data.held_out above 0, or leave it out.",
        )

    def inputs(self, recipe: str) -> list[tuple[str, Path]]:
        """Returns the local files and folders that `recipe` reads, as (key, path) pairs. Raises if data is missing."""
        sources = {}
        if recipe in ("train", "prepare_data", "generate", "cache_features"):
            sources["generate.prompts"] = self.prompt_sources()
            if not (recipe == "generate" and self.generate.prompts):
                sources["data.train"] = self.answered_sources()
        if recipe in ("train", "prepare_data", "evaluate", "measure_speedup"):
            sources["data.eval"] = self.data.eval_sources()
        inputs = [
            (key, path)
            for key, listed in sources.items()
            for source in listed
            for path in [Path(source.path).expanduser(), *files_of(source)]
        ]
        models = {"target.name": self.target.name, "draft.path": self.draft.path, "eval.baseline": self.eval.baseline}
        if recipe in ("evaluate", "measure_speedup"):
            models["eval.draft"] = self.eval.draft
        for key, name in models.items():
            inputs += [(key, Path(name).expanduser() / file) for file in ("config.json", "model.safetensors") if name]
        if self.data.chat_template:
            inputs.append(("data.chat_template", Path(self.data.chat_template).expanduser()))
        return inputs
