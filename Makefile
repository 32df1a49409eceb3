# Every target sets up what it needs, in the .venv*, .tools, .services, .cluster and .libfabric folders.
PYTHON ?= python3
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check

# The tests start a thousand processes. What they import is compiled once, and the rest never.
unexport PYTHONDONTWRITEBYTECODE

# To use an environment that is already set up, name its Python: make test-gpu RUN=python3
RUN ?= .venv/bin/python
READY = $(if $(filter .venv/bin/python,$(RUN)),.venv/ready)

# The folders that need more than `make test` sets up, or more time than it has.
APART = $(addprefix --ignore tests/,integrations/rl integrations/engines storage/services modelexpress \
    coordinator/cluster cli/two_hosts transport/libfabric transport/test_nixl.py reliability)
OVER_TLS = $(patsubst %,tests/transfer/test_%.py,faults relays resharding staged stream deltas)
OVER_NIXL = $(patsubst %,tests/transfer/test_%.py,swarm steps faults relays resharding ranks holding staged stream casts snapshots)
SHARING = tests/storage/services/test_sharing.py

PROTOS = $(wildcard src/weightwire/protocol/*.proto src/weightwire/modelexpress/protocol/*.proto)
PROTOC = .venv-oldest/bin/python -m grpc_tools.protoc -Isrc

.PHONY: all proto proto-check docs demo test test-heavy test-fabric test-storage test-cluster test-rl test-modelexpress test-engines test-engines-quick engines test-gpu test-install test-environments large soak fuzz fuzz-slice lint format performance bench bench-peers bench-swarm bench-storage bench-coordinator bench-page bench-tls bench-deltas bench-finetune bench-engines bench-caches bench-modelexpress bench-gpu

all: proto docs

demo: $(READY)
	$(RUN) -m weightwire demo

test: $(READY)
	$(RUN) -m pytest -m "not gpu and not heavy" -n 3 --dist loadfile $(APART)

test-heavy: $(READY)
	$(RUN) -m pytest -m "not gpu and heavy" -n 2 --dist loadfile $(APART)

# `make test` has the cases that take every transport. These are the rest, once more over NIXL.
test-fabric: $(READY) .libfabric/ready
	$(RUN) -m pytest -m "not gpu" -n 3 --over nixl $(OVER_NIXL)
	$(RUN) -m pytest -m "not gpu and not heavy" -n 3 --over tls $(OVER_TLS)
	$(RUN) -m pytest -m "not gpu" -n 3 tests/cli/two_hosts tests/transport/test_nixl.py
	scripts/with_libfabric.sh $(RUN) -m pytest tests/transport/libfabric

# Readers share an origin only if they start together, so those cases have the machine to themselves.
test-storage: $(READY) .services/ready
	$(RUN) -m pytest -m "not gpu" -n 2 --dist loadfile tests/storage/services --ignore $(SHARING)
	$(RUN) -m pytest -m "not gpu" $(SHARING)

# Chromium dials out by itself, so it gets a network with nothing but loopback.
test-cluster: $(READY) .cluster/ready
	unshare -rn sh -ec 'ip link set lo up; exec "$$@"' sh \
	    $(RUN) -m pytest -m "not gpu" $(or $(ARGS),-n 2 --dist loadgroup tests/coordinator/cluster)

# The example under Ray can take longer than the usual limit when it shares the cores.
test-rl: .venv/ready-rl .services/ready
	$(RUN) -m pytest -o faulthandler_timeout=600 -m "not gpu" tests/integrations/rl

# The stock client looks for a route to a public address unless told otherwise, so it gets none.
test-modelexpress: $(READY) .services/ready .venv-modelexpress/ready
	unshare -rn sh -ec 'ip link set lo up; exec "$$@"' sh \
	    $(RUN) -m pytest -m "not gpu" $(or $(ARGS),-n 2 --dist loadfile tests/modelexpress)

# The engines dial out by themselves, so they get a network with nothing but loopback. One test may
# start several, which takes longer than the usual limit.
test-engines test-engines-quick: $(READY) engines
	$(RUN) -m tests.integrations.engines.support.download
	unshare -rn sh -ec 'ip link set lo up; exec "$$@"' sh \
	    $(RUN) -m pytest -o faulthandler_timeout=900 $(if $(filter %-quick,$@),-m quick) \
	    $(or $(ARGS),tests/integrations/engines)

test-engines: .services/ready

engines: .tools/ready
	@$(MAKE) --no-print-directory --silent --jobs 2 .venv-vllm/ready .venv-sglang/ready

# Only the files with such cases, because the others import what a GPU machine may lack.
test-gpu: $(READY)
	@$(RUN) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no CUDA device")'
	$(RUN) -m pytest -m gpu $$(grep -rlE 'mark\.gpu|support\.devices' --include 'test_*.py' tests)

# A user namespace would leave root no other user to become.
test-environments: $(READY) .venv-oldest/ready .venv-newest/ready .services/ready .cluster/ready
	$(if $(filter 0,$(shell id -u)),unshare -n sh -ec 'ip link set lo up; exec "$$@"' sh) \
	    $(RUN) -m pytest -o faulthandler_timeout=600 -n 2 tests/reliability/environments

test-install: .venv/ready .venv-oldest/ready .tools/ready
	scripts/check_install.sh

large: $(READY)
	$(RUN) -m benchmarks.large $(ARGS)

soak: $(READY) .cluster/ready
	$(RUN) -m tests.reliability.soak $(ARGS)

fuzz: $(READY)
	$(RUN) -m tests.reliability.fuzz $(ARGS)

# The same inputs each time, so CI never fails on a new find.
fuzz-slice: $(READY)
	$(RUN) -m tests.reliability.fuzz --runs 200 --seed 1

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(dir $(RUN))lint-imports

format: $(READY)
	$(RUN) -m ruff check --fix-only .
	$(RUN) -m ruff format .

performance: $(READY) .venv-modelexpress/ready .venv-loaders/ready .services/ready .cluster/ready engines
	$(RUN) -m tests.integrations.engines.support.download
	$(RUN) -m benchmarks.performance $(ARGS)

bench: $(READY)
	$(RUN) -m weightwire bench $(ARGS)

bench-peers: $(READY) .venv-modelexpress/ready
	$(RUN) -m benchmarks.peers $(ARGS)

# These flags spare the install of ModelExpress.
bench-swarm: $(READY) $(if $(filter --no-baselines --redraw --modelexpress%,$(ARGS)),,.venv-modelexpress/ready)
	$(RUN) -m benchmarks.swarm $(ARGS)

bench-storage: $(READY) .services/ready .venv-loaders/ready
	$(RUN) -m benchmarks.storage $(ARGS)

bench-coordinator: $(READY) .cluster/ready
	$(RUN) -m benchmarks.coordinator $(ARGS)

bench-page: $(READY) .cluster/ready
	unshare -rn sh -ec 'ip link set lo up; exec "$$@"' sh $(RUN) -m benchmarks.page $(ARGS)

bench-tls: $(READY)
	$(RUN) -m benchmarks.tls $(ARGS)

bench-deltas: $(READY)
	$(RUN) -m benchmarks.deltas $(ARGS)

bench-finetune: $(READY)
	$(RUN) -m benchmarks.deltas.finetune $(ARGS)

bench-engines: $(READY) engines
	$(RUN) -m tests.integrations.engines.support.download
	HF_HUB_OFFLINE=1 unshare -rn sh -ec 'ip link set lo up; exec "$$@"' sh \
	    $(RUN) -m benchmarks.engines $(ARGS)

bench-caches: $(READY)
	$(RUN) -m benchmarks.compile_cache $(ARGS)

bench-modelexpress: $(READY)
	$(RUN) -m benchmarks.modelexpress_lists
	$(RUN) -m benchmarks.modelexpress_files $(ARGS)

bench-gpu: $(READY)
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(RUN) -m weightwire bench --device cuda $(ARGS)

docs: $(READY)
	$(RUN) scripts/settings_table.py docs/settings.md docs/migrating.md

proto: .venv-oldest/ready
	$(PROTOC) --python_out=src --pyi_out=src $(PROTOS)

proto-check: .venv-oldest/ready
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" $(PROTOS) && \
	for file in $$(cd "$$fresh" && find . -type f); do \
	    cmp "$$fresh/$$file" "src/$$file" || { echo "src/$$file is stale: run make"; exit 1; }; \
	done

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(PIP_INSTALL) --no-compile -r requirements-dev.txt
	.venv/bin/python -c 'import torch, weightwire.client'
	@touch $@

# verl goes beside the environment, for its wheel has a top-level `tests` that would hide ours.
.venv/ready-rl: .venv/ready requirements-rl.txt requirements-verl.txt
	.venv/bin/python $(PIP_INSTALL) --no-compile -r requirements-rl.txt
	.venv/bin/python $(PIP_INSTALL) --no-deps --upgrade --target .venv-verl -r requirements-verl.txt
	@touch $@

.venv-vllm/engine .venv-sglang/engine: .venv-%/engine: .tools/ready scripts/install_engine.sh tests/integrations/engines/rigs/%/skip.txt
	PYTHON=$(PYTHON) scripts/install_engine.sh $* engine
	@touch $@

.venv-vllm/ready .venv-sglang/ready: .venv-%/ready: .venv-%/engine pyproject.toml tests/integrations/engines/rigs/%/pyproject.toml
	PYTHON=$(PYTHON) scripts/install_engine.sh $* plugins
	@touch $@

# pip chooses torch, because uv does not read the settings that lead pip to a CPU build.
.tools/ready:
	$(PYTHON) $(PIP_INSTALL) --no-compile --root-user-action=ignore --upgrade --target .tools uv==0.13.15
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --dest .tools torch==2.13.0
	echo "torch @ file://$$(echo "$$PWD"/.tools/torch-2.13.0*.whl)" >.tools/torch.txt
	@touch $@

.services/ready: scripts/install_services.sh
	PYTHON=$(PYTHON) $<
	@touch $@

.cluster/ready: scripts/install_cluster.sh
	$<
	@touch $@

.libfabric/ready: scripts/with_libfabric.sh
	$<
	@touch $@

.venv-oldest/ready: requirements-oldest.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(PIP_INSTALL) -r $<
	@touch $@

.venv-newest/ready: scripts/install_newest_python.sh pyproject.toml .tools/ready
	PYTHON=$(PYTHON) $<
	@touch $@

.venv-loaders/ready: requirements-bench.txt
	$(PYTHON) -m venv .venv-loaders
	.venv-loaders/bin/python $(PIP_INSTALL) -r $<
	@touch $@

# With weightwire beside it, as on a worker that is half way across.
.venv-modelexpress/ready: .tools/ready pyproject.toml
	$(PYTHON) -m venv --clear --without-pip .venv-modelexpress
	PYTHON=$(PYTHON) scripts/uv_install.sh .venv-modelexpress \
	    torch modelexpress==0.7.0 nixl-cu12==1.5.2 --editable .
	@touch $@
