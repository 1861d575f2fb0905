# @package _global_
# The highest acceptance that we found for SmolLM2-135M in about 12 minutes of training on two CPU cores.
defaults:
  - smollm2_cpu
  - _self_

draft:
  vocab_size: null
  loss_vocab_size: 4096
  freeze_head: true
train:
  epochs: 4
  max_steps: 690  # Sized to that time. It ends the run on a larger corpus too, so raise it there.
