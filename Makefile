BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup run test lint

setup: $(READY)

$(READY): pyproject.toml scripts/setup.sh
	bash scripts/setup.sh
	touch $@

run: $(READY)
	$(BIN)/python -m omni_pipeline.duplex --tts-queue 16 $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
