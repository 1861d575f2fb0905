# Every target sets up what it needs. ARGS goes to the command, as in: make test ARGS="-k resume"
VENV := .venv
BIN := $(VENV)/bin
UV := .tools/uv/bin/uv
READY := $(VENV)/.installed
PEERS := .tools/nemo-automodel .tools/speculators
EXTRAS ?= dev
# A file stays on one worker, since its tests share their runs. ARGS=-n0 runs all in one process.
WORKERS := --numprocesses=logical --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
GPUS = $(shell $(BIN)/python -c "import torch; print(max(torch.cuda.device_count(), 1))")

.PHONY: run install test test-gpu test-compile test-serving test-slurm test-wheel lint bench lock

run: $(READY)
	$(BIN)/python recipes/train_eagle3.py experiment=quickstart output_dir=outputs/quickstart $(ARGS)

install: $(READY)

test: $(READY)
	$(BIN)/python -m pytest $(WORKERS) tests/unit_tests tests/functional_tests $(ARGS)

test-gpu: $(READY)
	$(BIN)/torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=$(GPUS) recipes/preflight.py \
		parallel=fsdp precision=bf16_precision_aware output_dir=outputs/preflight
	$(BIN)/python -m pytest -m gpu $(ARGS)

test-compile test-serving test-slurm test-wheel: test-%: $(READY)
	$(BIN)/python -m pytest -m $* -rP $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY) $(PEERS)
	$(BIN)/python -m benchmarks $(ARGS)

lock: $(UV)
	$(UV) pip compile pyproject.toml --extra dev --python-version 3.12 --no-header --no-annotate -q -o constraints.txt

# uv finds Python 3.12, or fetches it, whichever Python runs this.
$(UV):
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install -q uv==0.13.15

$(READY): pyproject.toml constraints.txt | $(UV)
	$(UV) venv -q --allow-existing --python 3.12 $(VENV)
	$(UV) pip install -q --compile-bytecode --python $(VENV) -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

$(PEERS): .tools/%: | $(UV)
	$(UV) venv -q --clear --relocatable --python 3.12 $@.partial
	$(UV) pip install -q --python $@.partial -c benchmarks/peers.txt $*
	mv $@.partial $@
