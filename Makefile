BIN := .venv/bin
READY := .venv/.ready
DEV_READY := .venv/.dev-ready

# Set-up leaves it to Python to byte-compile a library when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup run test test-all lint

setup: $(READY)

$(READY): pyproject.toml $(wildcard scripts/*)
	@bash scripts/setup.sh $(SETUP_FLAGS)
	@touch $@

$(DEV_READY): $(READY)
	@bash scripts/setup.sh --dev
	@touch $@

# Unless ARGS may name another model, the run will need lite's.
run: SETUP_FLAGS := $(if $(filter -m% --model% --config% --set% -h --help,$(ARGS)),,--lite)
run: $(READY)
	$(BIN)/python -m omni_pipeline.duplex --tts-queue 16 $(ARGS)

test: $(DEV_READY)
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-all: $(DEV_READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
