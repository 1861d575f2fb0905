output_dir: run
dry_run: false
recipe: train_eagle3
target:
  name: target
  revision: null
  dtype: auto
  attention: null
  shard: false
  trust_remote_code: false
data:
  train: train.jsonl
  eval: null
  split: train
  eval_split: test
  subset: null
  max_length: 4096
  max_record_chars: 4000000
  on_bad_record: stop
  chat_template: null
  template_args: {}
  workers: null
  cache_dir: null
generate:
  prompts: null
  num_prompts: 20000
  output: null
  max_new_tokens: 1024
  max_prompt_tokens: 256
  temperature: 0.0
  top_p: 1.0
  batch_size: 64
  server: null
  model: null
  api_key_env: OPENAI_API_KEY
  concurrency: 32
  timeout_s: 600.0
  retries: 6
features:
  cache: auto
  dir: null
  shard_tokens: 8192
draft:
  path: null
  vocab_size: 32
  taps:
  - 1
  - 2
  - 3
  intermediate_size: null
  fc_norm: false
  norm_output: false
  head_init: target
  freeze_head: false
  attention_init: random
  depth: 2
  depth_decay: 0.8
  chain_top_k: null
  loss: cross_entropy
  anchor_fraction: 1.0
  chunk_rows: 16384
train:
  epochs: 2
  max_steps: null
  seed: 0
  global_batch_size: 2
  micro_batch_tokens: 8192
  exit_after_steps: 1
  max_skipped_steps: 5
  exit_margin_s: 180.0
  deterministic: false
optimizer:
  name: adamw
  lr: 0.01
  head_lr: null
  schedule: cosine
  warmup_fraction: 0.015
  min_lr_ratio: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  clip_grad: 1.0
  muon_momentum: 0.95
  muon_steps: 5
parallel:
  name: ddp
  sharding: optim_grads_params
  overlap: true
  device: cpu
  timeout_s: 1200.0
precision:
  name: auto
  exp_avg_dtype: fp32
  exp_avg_sq_dtype: fp32
  initial_loss_scale: 65536.0
checkpoint:
  every: 500
  keep: 2
  path: null
eval:
  num_draft_tokens: 3
  max_new_tokens: 128
  max_prompts: 256
  batch_size: 16
  every: 1000
  temperatures: []
  longest_chain: 7
log:
  every: 1
  tensorboard: false
  wandb_project: null
  profile_steps: []
  straggler_threshold: 1.3
  straggler_patience: 3
slurm:
  nodes: 1
  gpus_per_node: 8
  cpus_per_task: null
  partition: null
  account: null
  time: 04:00:00
  job_name: null
  after: null
  container_image: null
  container_mounts: []
  setup: []
  options: {}
  python: null
  master_addr: null
  max_requeues: 20
