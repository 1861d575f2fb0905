# The project's own pinned tools, so that a commit is checked as CI checks it. Run `make install` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: layers
        name: import layers
        entry: .venv/bin/lint-imports --no-cache
        language: system
        files: ^(megatron_ext|recipes)/|^\.importlinter$
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(benchmarks|megatron_ext|recipes)/.*\.py$
        pass_filenames: false
