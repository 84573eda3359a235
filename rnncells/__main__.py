"""``python -m rnncells``: versions, back ends, parity with torch and a short race."""

from __future__ import annotations

import copy
import platform
import sys
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import rnncells
from rnncells.backends import cpu
from rnncells.runtime.setting import Refused

STEPS, BATCH, SIZE = 50, 16, 64


def _results(layer: torch.nn.Module, x: Tensor) -> list[Tensor]:
    output = layer(x)[0]
    return [output, *torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])]


def _milliseconds(call: Callable[[], list[Tensor]]) -> float:
    return 1e3 * min(timeit.repeat(lambda: call()[-1].cpu(), number=1, repeat=10))


def _check(kind: str, backend: str, device: str) -> bool:
    """Prints one line; false if the back end ran and was wrong."""
    theirs = getattr(torch.nn, kind)(SIZE, SIZE, device=device)
    ours = getattr(rnncells, kind)(SIZE, SIZE, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(STEPS, BATCH, SIZE, device=device, requires_grad=True)
    expected = _results(copy.deepcopy(theirs).cpu().double(), x.cpu().double())
    print(f"{kind:5}{backend:10}", end="")
    with rnncells.use_backend(backend):
        try:
            actual = _results(ours, x)
        except Refused as reason:
            print(f"not available: {reason}")
            return True
        pairs = zip(actual, expected, strict=True)
        error = torch.stack([(a.cpu() - e).abs().max() / e.abs().max() for a, e in pairs]).max()
        if not error.item() < (1e-4 if device == "cpu" else 1e-2):  # a GPU uses TF32
            print(f"DIFFERS from torch by {error.item():.1e}")
            return False
        time = _milliseconds(lambda: _results(ours, x))
    ratio = _milliseconds(lambda: _results(theirs, x)) / time
    print(f"matches torch to {error.item():.0e}; trains at {ratio:.1f}x its speed on {device}")
    return True


def main() -> int:
    versions = rnncells.__version__, torch.__version__, platform.python_version()
    print("rnncells {}, torch {}, Python {}".format(*versions))
    build = cpu.builds()[0] if cpu.engine() else "not built"
    print(f"CPU engine: {build}, {torch.get_num_threads()} threads")
    targets = [("reference", "cpu"), ("cpu", "cpu")]
    if torch.cuda.is_available():
        targets += [("triton", "cuda"), ("cuda", "cuda")]
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")
    torch.manual_seed(0)
    passed = [_check(kind, *target) for target in targets for kind in ("LSTM", "GRU", "RNN")]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
