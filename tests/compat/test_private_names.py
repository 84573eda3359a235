"""Whichever private name a release of torch drops, rnncells and torch go on giving right results.

Each name is hidden from the probes in a child of its own. Some are also deleted from torch, which
shows that nothing reaches them but through a probe. A short run takes a quarter of these cases, and
one in which all names are hidden at once.
"""

import ast
import gc
import os
import pkgutil
import re
import sys
import traceback
import warnings

import torch

from helpers.isolated import isolated, linux_only
from helpers.paths import PACKAGE

PATH = re.compile(r"torch[\w.]*:[\w.]+")


def probed_paths():
    trees = [ast.parse(file.read_bytes()) for file in (PACKAGE / "compat").glob("*.py")]
    texts = [x.value for tree in trees for x in ast.walk(tree) if isinstance(x, ast.Constant)]
    return sorted({text for text in texts if isinstance(text, str) and PATH.fullmatch(text)})


# torch's own eager code does without these.
DELETED = [
    "torch._C:_dynamo.guards._empty_strided_cpu",
    "torch._C:_is_any_autocast_enabled",
    "torch._C:_functorch.is_legacy_batchedtensor",
    "torch._C:_autograd._top_saved_tensors_default_hooks",
    "torch._C:_SetExcludeDispatchKeyGuard",
    "torch._C:_is_fwd_grad_enabled",
    "torch.autograd.forward_ad:_current_level",
    "torch.utils._pytree:_register_namedtuple",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_module",
    "torch._dynamo.utils:_get_error_on_graph_break",
    "torch._dynamo.comptime:comptime",
]


def remove(path, is_deleted):
    """With a ``path`` of None, every name is hidden."""
    if is_deleted:
        module, _, names = path.partition(":")
        owner, _, name = names.rpartition(".")
        delattr(pkgutil.resolve_name(f"{module}:{owner}"), name)
        return
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda name: resolve(name + "_is_gone" * (path in (name, None)))


def train_a_little():
    import rnncells

    theirs, x = torch.nn.LSTM(4, 3, 2), torch.randn(3, 2, 4)
    ours = rnncells.LSTM(4, 3, 2)
    ours.load_state_dict(theirs.state_dict())
    for layer in (ours, theirs):
        layer(x)[0].sum().backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    with torch.no_grad():
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(ours(x, lengths=[3, 1])[0][:1], theirs(x)[0][:1])
        cell = rnncells.ZoneoutCell(ours.unfuse(), 0, 0).eval()
        torch.testing.assert_close(cell.unroll(x)[0], theirs(x)[0])
    _, total = rnncells.scan(lambda x, h: (h, {"sum": h["sum"] + x}), x, {"sum": x[0] * 0})
    torch.testing.assert_close(total["sum"], x.sum(0))


def failures(cases):
    """Forks for each case, from a process that has imported Dynamo but not rnncells."""
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert "rnncells" not in sys.modules
    gc.freeze()  # as in ``isolated``, now for Dynamo's objects
    found = []
    for case in cases:
        if (child := os.fork()) == 0:
            try:
                # Torch 2.11 may abort if autograd's thread is left to rebuild the thread pool.
                torch.set_num_threads(1)
                remove(*case)
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", UserWarning)
                    train_a_little()
                assert len(caught) <= 1, [str(w.message) for w in caught]
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        found += [case] if os.waitpid(child, 0)[1] else []
    return found


@linux_only
def test_results_are_right_without_any_one_private_name():
    cases = [(path, False) for path in probed_paths()] + [(path, True) for path in DELETED]
    cases += [(f"torch.utils._pytree:tree_{x}", False) for x in ("flatten", "leaves", "map_only")]
    assert len(cases) > 60
    cases = [(None, False), *(cases if "RNNCELLS_FULL" in os.environ else cases[::4])]
    assert isolated(failures, cases, seconds=30 * len(cases)) == []
