PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python

.PHONY: demo test test-full lint unit programs clean

demo: .venv/demo.stamp
	$(BIN)/airflow-sky demo

test: lint programs
	$(BIN)/pytest -m "not full" $(ARGS)

test-full: lint programs
	$(BIN)/pytest $(ARGS)

unit: .venv/dev.stamp
	$(BIN)/pytest tests/unit $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The servers and tools that the tests start. They are installed only if missing, which needs Debian or Ubuntu.
programs:
	tests/install-programs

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
