"""``python -m rnncells``: back ends, parity with torch, a short race and a card's verdicts."""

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
from rnncells.runtime.admission import card, standings, verdicts
from rnncells.runtime.setting import Refused

STEPS, BATCH, SIZE = 50, 16, 64
KINDS = ("LSTM", "GRU", "RNN")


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


def _race_on(device: torch.device) -> list[tuple[str, str]]:
    """Prints the card's verdicts. Gives the targets that are safe to run in this process."""
    for kind in KINDS:
        x = torch.randn(STEPS, BATCH, SIZE, device=device, requires_grad=True)
        getattr(rnncells, kind)(SIZE, SIZE, device=device)(x)
    found = verdicts.all_on(device)
    print(f"\n{card.describe(device)}\n\n{standings.table(found)}\n")
    rejected = {verdict.contender for verdict in found if verdict.problem}
    return [(name, device.type) for name in ("auto", "triton", "cuda") if name not in rejected]


def main() -> int:
    versions = rnncells.__version__, torch.__version__, platform.python_version()
    print("rnncells {}, torch {}, Python {}".format(*versions))
    build = cpu.builds()[0] if cpu.engine() else "not built"
    print(f"CPU engine: {build}, {torch.get_num_threads()} threads")
    targets = [("reference", "cpu"), ("cpu", "cpu")]
    print(f"GPU: {torch.cuda.get_device_name() if torch.cuda.is_available() else 'none'}")
    if torch.cuda.is_available():
        targets += _race_on(torch.device("cuda", torch.cuda.current_device()))
    torch.manual_seed(0)
    passed = [_check(kind, *target) for target in targets for kind in KINDS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
