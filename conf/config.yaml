# Keys, types and defaults stand in the dataclasses that megatron_ext/config.py gathers. A group's file sets a few of them.
defaults:
  - schema
  - _self_
  - target: null
  - data: null
  - draft: eagle3
  - optimizer: null
  - parallel: ddp
  - precision: auto
  - slurm: gpu
  - experiment: null
