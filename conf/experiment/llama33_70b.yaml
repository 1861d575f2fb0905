# @package _global_
# Four nodes of 8 GPUs, with the target sharded over all of them. Has not run at full size.
defaults:
  - override /target: llama33_70b
  - override /parallel: fsdp
  - override /precision: bf16_precision_aware
  - _self_

eval:
  # Every decoding step gathers the whole target, so few and large batches are cheapest.
  max_prompts: 64
  batch_size: 64
parallel:
  timeout_s: 3600
slurm:
  nodes: 4
  gpus_per_node: 8
  cpus_per_task: 8
