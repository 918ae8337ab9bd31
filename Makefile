# Each target installs what it needs into $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Set to "no" to leave out the examples' large dependencies. Their tests are then skipped.
EXAMPLES ?= yes
# Set to "yes" to test with PyTorch, transformers, scikit-learn, OpenCV and MKL too. They take gigabytes.
LIBRARIES ?= no
# How many processes share the tests. With 0 they run in pytest's own, where a debugger works.
JOBS ?= 2
BENCHMARKS ?= core drop_in inference priorities nice arrays compiled pipelines video streams actors large batches tokens serving pure_python isolation probing start_up installed

RUN := $(VENV)/bin/python

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint serve chat transcribe video bench clean

demo: $(VENV)/.installed
	$(RUN) -m aiocpu demo

test: $(VENV)/.extra-test
ifeq ($(EXAMPLES),yes)
	@$(MAKE) -s $(VENV)/.extra-examples || echo "The examples' dependencies did not install."
endif
ifeq ($(LIBRARIES),yes)
	@$(MAKE) -s $(VENV)/.extra-libraries
endif
	$(RUN) -m pytest -n $(JOBS) --dist loadfile $(PYTEST_ARGS)

lint: $(VENV)/.extra-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	set -e; for system in linux win32 darwin; do \
		$(RUN) -m mypy --platform $$system --cache-dir .mypy_cache/$$system; done

serve: $(VENV)/.extra-examples
	$(RUN) examples/embedding_server.py $(ARGS)

chat: $(VENV)/.extra-models
	$(RUN) examples/token_server.py $(ARGS)

transcribe: $(VENV)/.extra-models
	$(RUN) examples/speech_to_text.py $(ARGS)

video: $(VENV)/.extra-models
	$(RUN) examples/label_video.py $(ARGS)

bench: $(VENV)/.extra-bench
	set -e; for name in $(BENCHMARKS); do $(RUN) examples/benchmarks/$$name.py; done
	$(RUN) examples/benchmarks/chart.py

clean:
	rm -rf $(VENV) build .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/.extra-%: $(VENV)/.installed
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
