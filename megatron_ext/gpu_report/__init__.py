"""The `gpu_report` command, which writes checks and timings on one GPU to a file. The benchmarks share its code."""
