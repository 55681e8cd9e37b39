# Requires make and any python3, which only installs uv into .uv. uv then finds or downloads the required Python.
# `make run UV=uv` uses an installed uv, and `make run PYTHON=/path/to/python` selects the interpreter of a new .venv.
PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= $(PYTHON_VERSION)
LOCAL_UV = .uv/bin/uv
UV ?= $(LOCAL_UV)
UV_PREREQUISITE = $(filter $(LOCAL_UV),$(UV))
BIN = .venv/bin
INSTALL = "$(UV)" pip install --python $(BIN)/python --constraints constraints.txt
INSTALL_INPUTS = pyproject.toml constraints.txt

UV_ERROR = uv could not be installed with python3 and its venv module. Fix the error above, \
	or install uv yourself and add UV=uv to the make command.
PYTHON_ERROR = Pinyon needs Python $(PYTHON_VERSION), not a free-threaded build. To select one, add PYTHON=/path/to/python \
	to the make command. A Mac needs macOS 14 or later on Apple Silicon, and a Python that does not run under Rosetta.
# The dependencies have wheels only for the interpreters that pass this check. Darwin 23 is macOS 14.
CHECK_PYTHON = $(BIN)/python -c 'import os, sys, sysconfig; host = os.uname(); sys.exit(not ( \
	"%d.%d" % sys.version_info[:2] == "$(PYTHON_VERSION)" and not sysconfig.get_config_var("Py_GIL_DISABLED") \
	and (host.sysname != "Darwin" or host.machine == "arm64" and int(host.release.split(".")[0]) >= 23)))' 2>/dev/null
# Recreate .venv if its first install did not finish, or if its interpreter is unsupported or missing.
VENV_PREREQUISITE := $(shell test ! -e .venv/unfinished && $(CHECK_PYTHON) || echo new-venv)

.PHONY: run install test lint mac-wheels constraints new-venv

run: .venv/installed
	@$(BIN)/pinyon run

install: .venv/installed

# Threads of numerical libraries spin while they wait, so with several test processes they make each other crawl.
test: .venv/installed-for-tests
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 $(ARGS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Fails if a pinned dependency has no wheel for the oldest supported Mac.
mac-wheels: | $(UV_PREREQUISITE)
	@MACOSX_DEPLOYMENT_TARGET=14.0 "$(UV)" pip compile pyproject.toml --constraints constraints.txt --quiet \
		--python-version $(PYTHON_VERSION) --python-platform aarch64-apple-darwin --only-binary :all: >/dev/null
	@echo "Every dependency has a wheel for Python $(PYTHON_VERSION) on macOS 14, arm64."

# Pins the latest releases that pyproject.toml allows, for Linux and macOS.
constraints: | $(UV_PREREQUISITE)
	"$(UV)" pip compile pyproject.toml --extra dev --group installer --universal --python-version $(PYTHON_VERSION) \
		--upgrade --no-annotate --custom-compile-command "make constraints" --quiet --output-file constraints.txt

# The pin is extracted because its environment marker would not match a python3 newer than the required Python.
$(LOCAL_UV):
	@{ python3 -m venv --clear .uv && .uv/bin/python -m pip --disable-pip-version-check install --quiet \
		--only-binary :all: "$$(grep -o '^uv==[^ ]*' constraints.txt)"; } >&2 \
		|| { echo "$(UV_ERROR)" >&2; exit 1; }

new-venv: | $(UV_PREREQUISITE)
	@"$(UV)" venv --quiet --clear --python "$(PYTHON)" .venv && touch .venv/unfinished && $(CHECK_PYTHON) \
		|| { echo "$(PYTHON_ERROR)" >&2; exit 1; }

.venv/installed: $(INSTALL_INPUTS) $(VENV_PREREQUISITE) | $(UV_PREREQUISITE)
	@$(INSTALL) --editable . >&2
	@rm -f .venv/unfinished && touch $@

.venv/installed-for-tests: $(INSTALL_INPUTS) $(VENV_PREREQUISITE) | $(UV_PREREQUISITE)
	$(INSTALL) --editable '.[dev]'
	@rm -f .venv/unfinished && touch $@ .venv/installed
