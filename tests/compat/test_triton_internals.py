"""A Triton that lacks an internal name costs speed and one warning. A mock driver is the card."""

import importlib
import os
import pkgutil
import warnings

import pytest
import torch

from helpers.isolated import isolated, linux_only
from helpers.support import GPU_TARGETS

pytestmark = [linux_only, pytest.mark.skipif("triton" not in GPU_TARGETS, reason="needs Triton")]

CARD = torch.device("cuda", 0)


def pretend_a_card(cache):
    """Kernels compile and load. It is never undone, so it needs a process of its own."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    from rnncells.backends.cuda import driver

    driver.card = lambda device: driver.Card(80, 108, 1 << 16)
    driver.Function = lambda *args: object()
    torch.cuda.get_device_capability = lambda device: (8, 0)


def remove(path):
    """Gives a function that puts the name back."""
    owner, _, name = path.rpartition(" ")
    owner = pkgutil.resolve_name(owner)
    value = getattr(owner, name)
    delattr(owner, name)
    return lambda: setattr(owner, name, value)


def chosen_without(path, cache, is_renamed=False):
    """What "auto" may take in two calls on a card, and the warnings."""
    from rnncells.runtime import routing

    if "interpreter" in path:
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        pretend_a_card(cache)
    put_back = remove(path)
    if is_renamed:  # Triton itself still finds it
        importlib.import_module("rnncells.backends.triton.functions")
        put_back()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = {"reference" if routing.absence_for_step(CARD) else "triton" for _ in range(2)}
    return found, [str(warning.message) for warning in caught]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton")


@pytest.mark.parametrize(
    "path",
    [
        "triton compile",
        "triton.compiler ASTSource",
        "triton.knobs runtime",
        "triton.language tuple",
        "triton.language.extra.cuda.libdevice exp",
        "triton.backends.compiler GPUTarget",
        "triton.runtime.interpreter TensorHandle",
    ],
)
def test_a_missing_name_is_the_reason_of_one_warning(tmp_path, path):
    """The cache is empty, as it is for a new release."""
    found, messages = isolated(chosen_without, path, tmp_path)
    assert found == {"reference"} and len(messages) == 1 and "cannot start" in messages[0]


@pytest.mark.parametrize(
    "path",
    [
        "triton knobs",
        "triton.knobs cache",
        "triton.runtime.cache FileCacheManager",
    ],
)
def test_kernels_do_without_a_name_that_has_a_substitute(cache, path):
    assert isolated(chosen_without, path, cache, True) == ({"triton"}, [])
