# @package _global_
# One node of 8 GPUs. Has not run at full size.
defaults:
  - override /target: qwen3_8b
  - override /parallel: distributed_optimizer
  - override /precision: bf16
  - _self_

slurm:
  nodes: 1
  gpus_per_node: 8
  cpus_per_task: 8
generate:
  max_new_tokens: 3072  # Room to think.
