"""The records of ``make gpu-check``, and the report that is made from them."""

import contextlib
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import report

Record = dict[str, Any]  # its "kind" is "machine", "part", "check", "time", "verdicts" or "cpu"

BACKENDS = ("auto", "triton", "cuda")
DTYPES = ("float16", "bfloat16", "float32")
MODES = ("inference", "training")
# For "auto", by whether torch runs cuDNN: the least geometric mean, and the least of any row.
TARGETS = {True: (2, 0.95), False: (10, 0.95)}


def write(path: Path, record: Record) -> None:
    """One append, so that processes can share the file and a killed one loses nothing."""
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read(path: Path, kind: str) -> list[Record]:
    records = []
    for line in path.read_text().splitlines():
        with contextlib.suppress(ValueError):  # a line cut short
            records.append(json.loads(line))
    return [record for record in records if record["kind"] == kind]


class Report:
    def __init__(self, path: Path) -> None:
        self.machine, self.parts = read(path, "machine"), read(path, "part")
        self.verdicts, self.cpu = read(path, "verdicts"), read(path, "cpu")
        self.checks = {(*_case(r), r["backend"]): r for r in read(path, "check")}
        self.runs = read(path, "time")  # each has its own timing of torch
        self.times = {(*_case(r), name): r for r in self.runs for name in r.get("ms", ())}

    def __str__(self) -> str:
        on_cpu = [self.cpu[0]["machine"], "", report.table(self.cpu)] if self.cpu else []
        sections = {
            "Machine": [record["text"] for record in self.machine],
            "Speed over torch's, and what ran": list(self.table()),
            "Geometric means": list(self.means()),
            "The card's verdicts": [record["text"] for record in self.verdicts],
            "CPU rows": on_cpu,
            "Problems": [f"- {line}" for line in self.problems()] or ["None."],
        }
        return "\n".join(f"## {k}\n\n" + "\n".join(v) + "\n" for k, v in sections.items() if v)

    def speedup(self, key: tuple[str, ...]) -> float:
        times = self.times[key]["ms"]
        return times["torch"][1] / times[key[3]][1]

    def table(self) -> Iterator[str]:
        yield f"| Row | dtype | Mode | torch, ms | {' | '.join(BACKENDS)} |"
        yield "|---|---|---|--:|" + "---|" * len(BACKENDS)
        for (*case, name), record in self.times.items():
            if name == "torch":
                cells = [self._cell((*case, backend)) for backend in BACKENDS]
                yield f"| {' | '.join([*case, format(record['ms']['torch'][1], '.3g'), *cells])} |"

    def _cell(self, key: tuple[str, ...]) -> str:
        check, record = self.checks.get(key, {}), self.times.get(key)
        if record is None:
            return next((word for word in ("failed", "refused") if word in check), "not timed")
        is_host_bound = record["host ms"][key[3]] > 0.8 * record["ms"][key[3]][1]
        ran = " + ".join(check["ran"]) or "no kernel of ours"
        wait = f", first call {check['first call, s']} s" if key[3] == "auto" else ""
        return f"{self.speedup(key):.2f}x {ran}{', host-bound' * is_host_bound}{wait}"

    def means(self) -> Iterator[str]:
        found = defaultdict(list)
        for key, record in self.times.items():
            if key[3] != "torch":
                found[key[3], record["against cuDNN"], key[1], key[2]].append(self.speedup(key))
        for (backend, is_cudnn, dtype, mode), speedups in sorted(found.items()):
            mean, worst = statistics.geometric_mean(speedups), min(speedups)
            line = f"- {backend} against {'cuDNN' if is_cudnn else 'a loop'}, {dtype}, {mode}: "
            line += f"{mean:.2f}x over {len(speedups)}, worst {worst:.2f}x"
            least_mean, least = TARGETS[is_cudnn]
            outcome = "meets" if mean >= least_mean and worst >= least else "MISSES"
            yield line + f"; {outcome} the target" * (backend == "auto")

    def problems(self) -> Iterator[str]:
        for part in self.parts:
            if part["outcome"] != "passed":
                yield f"{part['name']}: {part['outcome']}. {part['last line']}"
        failures = defaultdict(list)  # a fault makes many calls fail alike
        for key, record in [*self.checks.items(), *((_case(r), r) for r in self.runs)]:
            if "failed" in record:
                failures[key[:1] + key[3:]].append(f"{key[1]} {key[2]}: {record['failed']}")
        for key, messages in failures.items():
            yield f"{' on '.join(key)}, first of {len(messages)}: {messages[0].splitlines()[0]}"


def _case(record: Record) -> tuple[str, ...]:
    return record["row"], record["dtype"], record["mode"]
