# Each target sets up what it needs, in .venv (and .venv-jax, an environment without torch).
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: demo test lint

demo: .venv/examples.done
	$(BIN)/python -m examples.demo

test: .venv/dev.done .venv-jax/done
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/examples.done: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[examples]"
	touch $@

# ffcv is compiled on install, against OpenCV and libjpeg-turbo.
.venv/dev.done: .venv/examples.done
	pkg-config --exists opencv4 libturbojpeg || { $(SUDO) apt-get update -qq && \
		$(SUDO) apt-get install -qq -y --no-install-recommends \
		g++ pkg-config libopencv-dev libturbojpeg0-dev; }
	$(PIP) --editable ".[dev]"
	touch $@

.venv-jax/done: pyproject.toml
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/pip install --quiet --editable . jax optax click
	touch $@
