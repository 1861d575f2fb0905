"""The slow tier: what `make test` leaves to `make test-slow`, unless it is given a path or -k."""

# A file, or a test of it by the start of its name. `make test-slow` hands files out in this order, the longest first.
SLOW = [
    "test_layouts.py",
    "test_interpreter.py",
    "test_docs.py::test_a_documented_",
    "test_refresh_kills.py",
    "test_images.py",
    "test_refresh.py",
    "test_refresh_traffic.py",
    "test_refresh_kinds.py",
    "test_mtp.py",
    "test_start_and_subject.py",
    "test_faults.py",
    "test_resume.py::test_kills",
    "test_resume.py::test_a_hung",
    "test_resume.py::test_fp16",
    "test_resume.py::test_a_warning",
    "test_features.py",
    "test_repeats.py::test_no_result",
    "test_repeats.py::test_any_ranks",
    "test_repeats.py::test_the_gradient",
    "test_block_drafters.py",
    "test_defaults.py::test_a_default_run",
    "test_experiments.py",
    "test_streaming.py",
    "test_benchmarks.py",
    "test_train.py::test_torchrun",
    "test_train.py::test_a_terminal",
    "test_train.py::test_memorised",
    "test_preflight.py",
    "test_original_bugs.py",
    "test_methods.py",
    "test_families.py::test_it_trains",
    "test_stragglers.py",
    "test_loss_vocabulary.py",
    "test_generation_limits.py",
    "test_privacy.py::test_no_shared",
    "test_resume.py::test_a_full_disk",
    "test_families.py::test_batched",
    "test_statistics.py::test_sharded",
    "test_speculation.py::test_sampled",
    "test_prepare_data.py::test_logs",
]


def place_in_slow_tier(item):
    name = f"{item.path.name}::{item.name}"
    return next((place for place, start in enumerate(SLOW) if name.startswith(start)), None)
