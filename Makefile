# Each target sets up what it needs in .venv, which uses an installed torch if there is one.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
RUN = $(VENV)/bin/python

.PHONY: demo test lint sanitize wheels package-check arm-check windows-check ptx-check bench
.PHONY: gpu-check engine

demo: $(VENV)/.demo engine
	$(RUN) examples/language_model.py $(if $(TEXT),"$(TEXT)")

# Tests start over 100 processes, and each would compile the package if Python may not cache it.
test: $(VENV)/.dev engine
	$(RUN) -m compileall -q rnncells
	$(RUN) -m pytest -q -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

sanitize: $(VENV)/.dev
	MAKEFLAGS= $(RUN) -m tools.sanitize $(ARGS)

wheels: $(VENV)/.release
	$(RUN) -m tools.package wheels $(if $(ONLY),--only $(ONLY))

package-check: $(VENV)/.release
	$(RUN) -m tools.package sources '$(TORCH)'

windows-check: $(VENV)/.release
	$(RUN) -m tools.windows $(ARGS)

arm-check: $(VENV)/.release
	$(RUN) -m tools.arm $(ARGS)

ptx-check: $(VENV)/.dev
	RNNCELLS_FULL=1 $(RUN) -m pytest -q -n 2 tests/backends \
		-k 'ptx or cuda or triton_compile' $(ARGS)

bench: $(VENV)/.bench engine
	TORCH_CPP_LOG_LEVEL=ERROR $(RUN) -m bench.cpu
	$(RUN) -m bench.literature

# For a machine with a card and no network: it installs nothing.
gpu-check:
	$(PYTHON) -m bench.gpu $(ARGS)

# Under make -j, ninja would complain that it cannot reach make's job server.
engine: $(VENV)/.tools
	MAKEFLAGS= $(RUN) setup.py --quiet build_ext --inplace

# --system-site-packages does not reach into an active environment, so its folder is linked.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PYTHON) -c 'import site; print(*site.getsitepackages(), site.getusersitepackages(), sep="\n")' \
		> "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/installed.pth"
	$(RUN) -m pip install --quiet 'setuptools>=77' ninja
	touch $@

$(VENV)/.base: $(VENV)/.tools
	$(RUN) -c 'import torch' 2>/dev/null || $(RUN) -m pip install --quiet '$(TORCH)'
	touch $@

# torch's CUDA wheels bring their own Triton and NVRTC. Other builds get those of torch 2.13.
$(VENV)/.gpu: $(VENV)/.base
	$(RUN) -c 'import triton' 2>/dev/null || $(RUN) -m pip install --quiet \
		'triton==3.7.*; sys_platform == "linux"' 'nvidia-cuda-nvrtc==13.0.*; sys_platform == "linux"'
	touch $@

$(VENV)/.dev: $(VENV)/.gpu

# These targets build in copies of the tree, so the package itself is not installed.
$(VENV)/.release: pyproject.toml $(VENV)/.base
	$(RUN) -m pip install --quiet 'pip>=25.1'
	$(RUN) -m pip install --quiet --group release
	touch $@

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/.base
	$(RUN) -m pip install --quiet --no-build-isolation --editable '.[$*]'
	touch $@
