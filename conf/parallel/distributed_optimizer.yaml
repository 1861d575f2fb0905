name: distributed_optimizer
