"""Trains a character language model with rnncells.LSTM, beside its torch.nn.LSTM twin.

Both train on a CUDA card if the machine has one. Ours then samples its text in one fused loop.
"""

import argparse
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tqdm import tqdm

import rnncells

EMBEDDING, HIDDEN, LENGTH, BATCH = 32, 128, 100, 16


class Model(torch.nn.Module):
    def __init__(self, lstm, symbols):
        super().__init__()
        self.embed = torch.nn.Embedding(symbols, EMBEDDING)
        self.lstm = lstm(EMBEDDING, HIDDEN, num_layers=2)
        self.head = torch.nn.Linear(HIDDEN, symbols)

    def forward(self, characters, state=None):
        outputs, state = self.lstm(self.embed(characters), state)
        return self.head(outputs), state


def clock(device):
    """The time, once the device has done all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class Trainer:
    def __init__(self, lstm, symbols, device="cpu"):
        torch.manual_seed(0)
        self.model = Model(lstm, symbols).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=5e-3, fused=True)
        self.losses, self.seconds = [], []

    def step(self, window):
        start = clock(window.device)
        logits, _ = self.model(window[:-1])
        loss = F.cross_entropy(logits.flatten(0, 1), window[1:].flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.seconds.append(clock(window.device) - start)
        self.losses.append(loss.item())

    @property
    def loss(self):
        return sum(self.losses[-50:]) / len(self.losses[-50:])


def python_loop(step, inputs, state, steps):
    """What ``rnncells.scan`` does, as one would write it."""
    outputs = []
    for _ in range(steps):
        output, state = step(inputs, state)
        outputs.append(output)
    return torch.stack(outputs), state


@torch.no_grad()
def sample(model, first, length, loop=rnncells.scan):
    """The characters that the model writes after ``first``, and the seconds that each took."""

    def step(_, state):
        character, memory = state
        logits, memory = model(character[None], memory)
        character = torch.multinomial((logits[0] / 0.7).softmax(1), 1)[:, 0]
        return character, (character, memory)

    torch.manual_seed(0)
    zeros = torch.zeros(2, 1, HIDDEN, device=first.device)
    start = clock(first.device)
    written, _ = loop(step, None, (first.view(1), (zeros, zeros)), steps=length)
    return written[:, 0].tolist(), (clock(first.device) - start) / length


def read(path):
    if path is None:
        return " ".join(" ".join(topics.values()).split())
    try:
        data = path.read_bytes()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace").replace("\r\n", "\n")
    if len(text) <= LENGTH:
        sys.exit(f"{path} has {len(text)} characters; training needs more than {LENGTH}")
    return text


def encode(text):
    alphabet = sorted(set(text))
    number = {character: i for i, character in enumerate(alphabet)}
    return alphabet, torch.tensor([number[character] for character in text])


def random_window(data):
    return data[torch.arange(LENGTH + 1)[:, None] + torch.randint(len(data) - LENGTH, (BATCH,))]


def median_ms(seconds):
    return 1e3 * torch.tensor(seconds).median().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seconds", type=float, default=40, help="stop early after this long")
    parser.add_argument("--cpu", action="store_true", help="train on the CPU even with a card")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() and not options.cpu else "cpu")
    alphabet, data = encode(read(options.text))

    ours, twin = (Trainer(lstm, len(alphabet), device) for lstm in (rnncells.LSTM, torch.nn.LSTM))
    with tqdm(range(max(1, options.steps)), unit="step") as progress:
        for _ in progress:
            window = random_window(data).to(device)
            ours.step(window)
            twin.step(window)
            progress.set_postfix_str(f"loss {ours.loss:.3f}, twin {twin.loss:.3f}", refresh=False)
            if progress.format_dict["elapsed"] > options.seconds:
                break

    first = data[0].to(device)
    written, _ = sample(ours.model, first, 400)  # this first call also traces the step
    writing = [sample(ours.model, first, 400)[1] for _ in range(3)]
    twin_writing = [sample(twin.model, first, 400, python_loop)[1] for _ in range(3)]
    if device.type == "cuda":
        print(f"device: {torch.cuda.get_device_name(device)}")
    print(rnncells.explain(ours.model, window).splitlines()[1].strip())
    print(f"loss: {ours.loss:.3f} with rnncells.LSTM, {twin.loss:.3f} with torch.nn.LSTM")
    for task, mine, theirs in (
        ("a training step of the whole model", ours.seconds, twin.seconds),
        ("writing one character", writing, twin_writing),
    ):
        mine, theirs = median_ms(mine), median_ms(theirs)
        print(f"{task}: {mine:.3g} ms against {theirs:.3g} ms, {theirs / mine:.1f}x as fast")
    print("sample:", "".join(alphabet[i] for i in written))


if __name__ == "__main__":
    main()
