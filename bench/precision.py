"""bfloat16 and int8 on the large rows, beside our float32 and beside torch's own."""

import argparse
import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.ao.quantization import quantize_dynamic
from torch.nn.functional import cross_entropy

import rnncells
from bench import workloads
from bench.contest import Contest, verify
from bench.report import machine
from bench.timing import race
from examples import language_model as demo

LARGE = [w for w in workloads.CPU if w.hidden >= 256]


def autocast(call: Callable[[], Any]) -> Callable[[], Any]:
    return torch.autocast("cpu")(call)


def ratios(calls: dict[str, Callable[[], Any]], seconds: float) -> list[str]:
    """The float32 time over our time, and then torch's time over ours, for each other format."""
    expected = calls["float32"]()[0]
    for call in calls.values():
        verify(call()[0].float(), expected, 0.15)
    times = {name: timing.median for name, timing in race(calls, seconds).items()}
    return [
        f"{times[peer] / times[name]:.2f}x" if peer in times else ""
        for name in times
        if not name.startswith(("float32", "torch"))
        for peer in ("float32", f"torch {name}")
    ]


def measure(workload: workloads.Workload, seconds: float) -> list[str]:
    full, half = Contest(workload), Contest(workload)
    half.to(torch.bfloat16)
    args = (full.x, full.state)
    ours = rnncells.quantize(copy.deepcopy(full.module))
    calls = {"float32": full.ours(), "bf16": half.ours(), "torch bf16": half.theirs()}
    calls |= {"autocast": autocast(full.ours()), "int8": lambda: ours(*args)}
    if not workload.projection:  # torch has no int8 projection
        theirs = quantize_dynamic(torch.nn.Sequential(full.peer))[0]
        calls["torch int8"] = lambda: theirs(*args)
    with torch.no_grad():
        cells = ratios(calls, seconds)
    del cells[3]  # torch's autocast is its bf16 plus casts
    if workload.steps == 1:
        return [*cells, "", ""]
    steps = dict(zip(("bf16", "torch bf16"), half.training(), strict=True))
    return cells + ratios({"float32": full.training()[0], **steps}, seconds)


def demo_losses() -> None:
    """Trains the demo's model, and gives its loss in each format on text that it has not seen."""
    alphabet, data = demo.encode(demo.read(None))
    seen, unseen = data.tensor_split([len(data) * 9 // 10])
    trainer = demo.Trainer(rnncells.LSTM, len(alphabet))
    for _ in range(1200):
        trainer.step(demo.random_window(seen))
    windows = unseen.unfold(0, demo.LENGTH + 1, demo.LENGTH).t()
    models = {
        "float32": trainer.model,
        "bf16": copy.deepcopy(trainer.model).bfloat16(),
        "int8": rnncells.quantize(copy.deepcopy(trainer.model)),
    }
    print("\nThe demo's loss, in nats per character:")
    with torch.no_grad():
        for name, model in models.items():
            logits = model(windows[:-1])[0].float().flatten(0, 1)
            print(f"  {name}: {cross_entropy(logits, windows[1:].flatten()):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and row")
    seconds = parser.parse_args().seconds
    warnings.simplefilter("ignore")  # torch's int8 modules are deprecated
    print(f"{machine()}\n")
    print("| Workload | bf16 | vs torch's | autocast | int8 | vs torch's | training | vs torch's |")
    print("|---|" + "--:|" * 7)
    for workload in LARGE:
        print("| " + " | ".join([workload.name, *measure(workload, seconds)]) + " |", flush=True)
    demo_losses()


if __name__ == "__main__":
    main()
