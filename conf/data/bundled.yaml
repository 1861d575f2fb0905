# A small corpus answered by SmolLM2-135M-Instruct, and prompts that it doesn't hold.
train: bundled:train
eval: bundled:eval
