# @package _global_
# For `evaluate`: measures as papers do, on every prompt of each file in data.eval, with whole answers.
eval:
  by_file: true
  temperatures: [1.0]
  max_prompts: null
  max_new_tokens: 4096
