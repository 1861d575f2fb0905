"""The whole config. Every recipe reads the same one, so a chain of jobs shares its overrides."""

from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from megatron_ext.data.config import DataConfig, Source
from megatron_ext.data.folders import files_of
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

_OTHER_NAMES = {"train_eagle3": "train"}


def stage_of(recipe: str) -> str:
    """The module of `stages` that a recipe runs."""
    return _OTHER_NAMES.get(recipe, recipe)


@dataclass
class Config:
    """Every setting of a run, by section. docs/configuration.md explains each key."""

    output_dir: str = "outputs/eagle3"
    dry_run: bool = False
    recipe: Any = "train_eagle3"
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

    def __post_init__(self) -> None:
        require(self.output_dir, "output_dir is empty. Name a folder for the run.")
        require_choice("draft.method", self.draft.method, list(METHODS))
        require_compatible(self.parallel, self.precision, self.optimizer)
        self.prompt_sources()

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()

    @property
    def cache_folder(self) -> Path:
        return Path(self.data.cache_dir or self.folder / "cache").expanduser()

    @property
    def features_folder(self) -> Path:
        return Path(self.features.dir or self.folder / "features").expanduser()

    @property
    def generated_file(self) -> Path:
        return Path(self.generate.output or self.folder / "conversations.jsonl").expanduser()

    @property
    def serves_target(self) -> bool:
        """Whether vLLM runs the target's layers, so that the ranks never load them."""
        return bool(self.engine.python or self.features.server)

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
        stage = stage_of(recipe)
        require(
            self.target.name or stage in ("export", "preflight"),
            "target.name is not set. Give a hub id or a folder, as in target.name=Qwen/Qwen3-8B.",
        )
        require(
            not self.dry_run or stage == "train",
            f"{recipe} has no dry run. Remove dry_run=true, which is for train and submit.",
        )
        require(
            stage not in ("evaluate", "measure_speedup") or self.data.eval,
            "data.eval is not set. Give the prompts to evaluate on, as in data.eval=bundled:eval.",
        )
        require(
            stage != "measure_speedup" or self.engine.python,
            "engine.python is not set. Name the Python of an install of vLLM, which is what is timed.",
        )
        require(
            stage != "train" or not self.train.patience or (self.data.eval and self.eval.every),
            "train.patience counts evaluations during training. Set data.eval and eval.every, or train.patience=null.",
        )
        require(
            not (self.serves_target and self.target.shard),
            "target.shard=true splits a target that the ranks load, and here vLLM runs it. Set target.shard=false.",
        )
        require(
            self.trains_on_generated
            or not self.generate.prompts
            or stage not in ("train", "prepare_data", "cache_features"),
            "Both data.train and generate.prompts are set. Keep data.train to train on its answers as they are, "
            "or generate.prompts to train on the target's.",
        )

    def inputs(self, recipe: str) -> list[tuple[str, Path]]:
        """The files and data folders here that `recipe` reads, each after its key. Raises if data is missing."""
        stage, sources = stage_of(recipe), {}
        if stage in ("train", "prepare_data", "generate", "cache_features"):
            sources["generate.prompts" if self.generate.prompts else "data.train"] = self.given_sources()
        if stage in ("train", "prepare_data", "evaluate", "measure_speedup"):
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

    def require_data_files(self, recipe: str) -> None:
        self.inputs(recipe)
