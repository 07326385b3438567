PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
# Without bytecode, each Airflow process that a test starts takes twice as long to load.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test _system _real _checks _units test-full test-stock stock-up stock-down test-kubernetes kubernetes-up kubernetes-down test-versions soak lint docs unit bench reference stubs programs programs-full programs-stock clean

demo: .venv/demo.stamp
	$(BIN)/airflow-sky demo $(ARGS)

# The tiers with servers wait a lot, so all run side by side. What only computes gives way, and comes in two halves.
LANES := _system _real _checks _units
HALF := tests/unit/cache tests/unit/functions tests/unit/remote
QUICK := $(BIN)/pytest -m "not full" --durations=10
test: .venv/dev.stamp programs
	$(if $(ARGS),$(MAKE) lint && $(QUICK) $(ARGS),$(MAKE) --jobs --keep-going --output-sync $(LANES))

_system _real:
	$(QUICK) tests/$(@:_%=%)

_checks:
	nice -n 10 $(MAKE) lint docs
	nice -n 10 $(QUICK) tests/unit $(HALF:%=--ignore=%)

_units:
	nice -n 10 $(QUICK) $(HALF)

test-full: lint docs programs-full
	$(BIN)/pytest $(ARGS)
	$(if $(ARGS),,$(MAKE) test-stock)
	$(if $(ARGS),,$(MAKE) test-kubernetes)
	$(if $(ARGS),,$(MAKE) test-versions)

# SkyPilot with its own SSH runner, rsync and Ray, in namespaces that need root. While `make stock-up` keeps a rig
# in another terminal, `make test-stock RIG=enter` uses that one.
RIG ?= run
PODS ?= 3
test-stock: programs-stock .venv/dev.stamp
	$(BIN)/python -m tests.stock.rig $(RIG) $(BIN)/pytest -o testpaths=tests/stock -o 'norecursedirs=.* rig' $(ARGS)

stock-up: programs-stock .venv/dev.stamp
	$(BIN)/python -m tests.stock.rig up

# SkyPilot on a real Kubernetes, likewise. Its programs go into the cache, and not onto the machine.
test-kubernetes: .venv/dev.stamp
	$(BIN)/python -c "from tests.support.training import torch_packages; torch_packages()"
	$(BIN)/python -m tests.kubernetes.rig $(RIG) env AIRFLOW_SKY_TEST_WIDTH=$(PODS) \
		$(BIN)/pytest -o testpaths=tests/kubernetes -o 'norecursedirs=.* rig' $(ARGS)

kubernetes-up: .venv/dev.stamp
	$(BIN)/python -m tests.kubernetes.rig up

stock-down kubernetes-down:
	$(BIN)/python -m tests.$(@:-down=).rig down

# Each pair is a recipe of tests/support/environments.py and a SkyPilot release.
VERSIONS ?= 3.4:0.14.3 3.3:0.14.3 3.2:0.14.1 3.1:0.13.0 3.0:0.13.0 2.11:0.12.3 floors:0.14.3
NIGHTLY ?= yes
test-versions: .venv/dev.stamp programs-full
	set -e; for pair in $(VERSIONS); do \
		AIRFLOW_SKY_TEST_AIRFLOW=$${pair%:*} AIRFLOW_SKY_SANDBOX_VERSION=$${pair#*:} $(BIN)/pytest @tests/versions.txt $(ARGS); \
	done
	$(if $(NIGHTLY),tests/run-nightly $(ARGS))

# It takes SEED and MINUTES.
soak: .venv/dev.stamp programs
	$(BIN)/pytest -s tests/soak/test_soak.py $(ARGS)

unit: .venv/dev.stamp
	$(BIN)/pytest tests/unit $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.stamp
	$(BIN)/mkdocs build

bench: .venv/dev.stamp programs
	set -e; for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script; done

reference: .venv/dev.stamp
	$(BIN)/python -m tests.support.reference
	$(BIN)/python -m tests.support.surface

# This protoc writes code that protobuf 4.25 and every later one can load. Each module gets a descriptor pool of its
# own, since the shared one refuses a second definition of SkyPilot's names.
STUBS ?= .
stubs: | $(BIN)/uv
	$(BIN)/uv run --quiet --no-project --isolated --python ">=3.10,<3.13" --with grpcio-tools==1.62.3 \
		python -m grpc_tools.protoc -I. --python_out=$(STUBS) --pyi_out=$(STUBS) airflow_sky/client/proto/*.proto
	sed -i 's/_descriptor_pool.Default()/_descriptor_pool.DescriptorPool()/' $(STUBS)/airflow_sky/client/proto/*_pb2.py

# The servers and tools that the tests start. They are installed only if missing, which needs Debian or Ubuntu.
programs:
	tests/install-programs

programs-full:
	tests/install-programs full

programs-stock:
	@[ "$$(id -u)" = 0 ] || { echo "The stock tier needs root: it makes network, PID and mount namespaces." >&2; exit 1; }
	tests/install-programs stock

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/demo.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[sandbox]"
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[sandbox]" --group dev
	touch $@
