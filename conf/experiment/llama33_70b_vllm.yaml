# @package _global_
# Four nodes of 8 GPUs. Each runs one vLLM over all its GPUs, beside the draft. Has not run at full size.
defaults:
  - override /target: llama33_70b
  - override /parallel: fsdp
  - override /precision: bf16_precision_aware
  - _self_

target:
  shard: false
engine:
  python: python  # One that has vLLM, as in its image.
  tensor_parallel: 8
features:
  cache: never  # A cache would take 66 GB for a million tokens.
slurm:
  nodes: 4
  gpus_per_node: 8
  cpus_per_task: 8
