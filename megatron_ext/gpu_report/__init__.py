"""The `gpu_report` command: checks and timings on one GPU, in one file. The benchmarks share its contestants."""
