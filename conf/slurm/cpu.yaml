# One CPU rank a node.
gpus_per_node: 0
