# @package _global_
# DSpark on one node of 8 GPUs. Has not run at full size.
defaults:
  - qwen3_8b
  - override /draft: dspark
  - override /parallel: fsdp
  - _self_

train:
  micro_batch_tokens: 4096
