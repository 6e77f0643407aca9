CONFIG ?= demo
RUN ?= runs/$(basename $(notdir $(CONFIG)))
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)
# Every GPU that is there, a process each. Counted when a recipe needs it, since torch may not be installed yet.
GPUS = $(shell command -v nvidia-smi >/dev/null && $(BIN)/python -c 'import torch; print(torch.cuda.device_count())')
LAUNCH = $(BIN)/accelerate launch --config_file configs/accelerate/one-node.yaml --num_processes $(GPUS) -m valuetree
VALUETREE = $(if $(filter-out 0 1,$(GPUS)),$(LAUNCH),$(BIN)/valuetree)
# Run again, a target continues. ARGS=--overwrite starts afresh.
RESUME = $(if $(filter --overwrite,$(ARGS)),,--resume)

# torchrun would kill its processes 30 s after a signal, in the middle of a long step.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT ?= 600

# Libraries are compiled on first use, not at install. Unless that is kept, every process pays for it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install train proxy critic decode test test-slow test-families test-servers gpu-check lint bench

demo: install
	$(MAKE) train
	$(MAKE) decode

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

train: install
	$(VALUETREE) train --config $(CONFIG) --output_dir $(RUN) $(RESUME) $(ARGS)

# It goes on from the demo's run, which it trains first if need be.
proxy: install
	$(MAKE) train CONFIG=demo RUN=runs/demo ARGS=
	$(MAKE) train CONFIG=proxy RUN=runs/proxy

critic: install
	$(VALUETREE) fit-critic --config $(CONFIG) --checkpoint $(RUN) $(RESUME) $(ARGS)

decode: install
	$(VALUETREE) compare --config $(CONFIG) --checkpoint $(RUN) --output_dir $(RUN)/results $(ARGS)

# These start other processes or a browser, or go through every preset or family of models.
SLOW := tests/end_to_end tests/runtime/test_simulated_gpu.py tests/decode/backends/test_triton.py \
	tests/decode/backends/test_families.py tests/report/test_page.py tests/report/test_charts.py \
	tests/serve/test_playground.py

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(addprefix --ignore=,$(SLOW)) $(ARGS)

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(SLOW) $(ARGS)

test-families: install
	FAMILIES=all $(BIN)/pytest --numprocesses 2 --dist loadgroup tests/decode/backends/test_families.py tests/runtime/test_simulated_gpu.py $(ARGS)

.servers/%/.installed: tests/servers/install.sh | install
	PYTHON=$(BIN)/python tests/servers/install.sh $* $(abspath $(@D))
	touch $@

# The real llama.cpp and vLLM, on a CPU, and then real clients. It needs micromamba.
test-servers: install .servers/llama/.installed .servers/vllm/.installed
	$(BIN)/pytest tests/servers $(ARGS)
	bash tests/servers/clients.sh .servers/clients

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy valuetree benchmarks

# TRL 1.12 was the last with a PPO trainer, so it gets an environment of its own.
.venv-trl/.installed:
	$(PYTHON) -m venv .venv-trl
	.venv-trl/bin/pip install --quiet '$(TORCH)'
	.venv-trl/bin/pip install --quiet trl==1.12.0 $(shell grep -E '^(transformers|peft|accelerate)==' constraints.txt)
	touch $@

# With RUN's policy and critic if it has been trained, unless ARGS asks for a --size.
bench: install .venv-trl/.installed
	$(BIN)/python benchmarks/speed.py $(if $(findstring --size,$(ARGS)),,$(if $(wildcard $(RUN)/checkpoints),--checkpoint $(RUN))) $(ARGS)
