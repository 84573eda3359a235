"""Whole models in training, before and after ``convert``: ``python -m bench.models``.

Each is written with torch's modules alone, in the way that such models usually are. It makes its
own random batch, and calling it gives the loss.
"""

import argparse
import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnncells
from bench.contest import verify
from bench.timing import race


class AttentionDecoder(nn.Module):
    """BiGRU encoder, and an LSTMCell of 256 with attention, stepped by hand; T=30, B=16"""

    def __init__(self, words: int = 1000, size: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, size // 2)
        self.encoder = nn.GRU(size // 2, size // 2, batch_first=True, bidirectional=True)
        self.cell = nn.LSTMCell(size // 2 + size, size)
        self.keys, self.out = nn.Linear(size, size, False), nn.Linear(2 * size, words)
        self.source, self.target = torch.randint(words, (16, 30)), torch.randint(words, (31, 16))

    def forward(self) -> Tensor:
        memory, _ = self.encoder(self.embed(self.source))
        keys, context, state, features = self.keys(memory), memory.mean(1), None, []
        for word in self.embed(self.target[:-1]):
            state = self.cell(torch.cat([word, context], 1), state)
            weights = (state[0][:, None] @ keys.mT).softmax(2)
            context = (weights @ memory).squeeze(1)
            features.append(torch.cat([state[0], context], 1))
        return F.cross_entropy(self.out(torch.cat(features)), self.target[1:].flatten())


class RecurrentPPO(nn.Module):
    """LSTM 64→128, called with T=1 so that ended episodes reset it; T=128, B=8"""

    def __init__(self, steps: int = 128, batch: int = 8) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        self.core, self.actor, self.critic = nn.LSTM(64, 128), nn.Linear(128, 6), nn.Linear(128, 1)
        self.seen, self.actions = torch.randn(steps, batch, 32), torch.randint(6, (steps, batch))
        self.goes_on = (torch.rand(steps, batch, 1) > 0.03).float()
        self.advantages, self.returns, noise = torch.randn(3, steps, batch)
        self.old_log_probs = 0.1 * noise - 1.8

    def forward(self) -> Tensor:
        h = c = torch.zeros(1, self.seen.shape[1], 128)
        outputs = []
        for x, keep in zip(self.body(self.seen).split(1), self.goes_on, strict=True):
            y, (h, c) = self.core(x, (keep * h, keep * c))
            outputs.append(y)
        features = torch.cat(outputs)
        policy = torch.distributions.Categorical(logits=self.actor(features))
        ratio = (policy.log_prob(self.actions) - self.old_log_probs).exp()
        gain = torch.min(ratio * self.advantages, ratio.clamp(0.8, 1.2) * self.advantages)
        error = F.mse_loss(self.critic(features).squeeze(2), self.returns)
        return 0.5 * error - gain.mean() - 0.01 * policy.entropy().mean()


class DualPathSeparator(nn.Module):
    """2 blocks of BiLSTMs 64→64, within and across 40 chunks of 50 frames; B=1"""

    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Conv1d(1, size, 8, 8), nn.ConvTranspose1d(size, 1, 8, 8)
        self.paths = nn.ModuleList(nn.LSTM(size, size, bidirectional=True) for _ in range(4))
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Linear(2 * size, size), nn.LayerNorm(size)) for _ in range(4)
        )
        self.masks, self.sources = nn.Linear(size, 2 * size), torch.randn(2, 1, 16000)

    def forward(self) -> Tensor:
        frames = self.encoder(self.sources.sum(0)).relu()
        x = frames.t().unflatten(0, (40, 50))
        for path, mixer in zip(self.paths, self.mixers, strict=True):
            x = (x + mixer(path(x)[0])).transpose(0, 1)
        masks = self.masks(x.flatten(0, 1)).sigmoid().t().unflatten(0, (2, -1))
        return F.mse_loss(self.decoder(masks * frames), self.sources)


class Tagger(nn.Module):
    """BiLSTM 100→128 x2 on packed sentences of 8 to 40 words; B=32"""

    def __init__(self, words: int = 5000, tags: int = 17) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(words, 100), nn.Linear(256, tags)
        self.lstm = nn.LSTM(100, 128, 2, bidirectional=True)
        self.words, self.lengths = torch.randint(words, (40, 32)), torch.randint(8, 41, (32,))
        is_padding = torch.arange(40)[:, None] >= self.lengths
        self.tags = torch.randint(tags, (40, 32)).masked_fill(is_padding, -100)

    def forward(self) -> Tensor:
        packed = pack_padded_sequence(self.embed(self.words), self.lengths, enforce_sorted=False)
        features, _ = pad_packed_sequence(self.lstm(packed)[0], total_length=40)
        return F.cross_entropy(self.out(features).flatten(0, 1), self.tags.flatten())


class Forecaster(nn.Module):
    """LSTMCell of 64, fed its own last prediction; T=48, B=16"""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(8 + 1, 64), nn.Linear(64, 1)
        self.xs, self.targets = torch.randn(48, 16, 8), torch.randn(48, 16, 1)
        self.first = torch.zeros(16, 1), torch.zeros(16, 64), torch.zeros(16, 64)

    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        y, h, c = state
        h, c = self.cell(torch.cat([x, y], 1), (h, c))
        y = self.head(h)
        return y, (y, h, c)

    def forward(self) -> Tensor:
        state, ys = self.first, []
        for x in self.xs:
            y, state = self.step(x, state)
            ys.append(y)
        return F.mse_loss(torch.stack(ys), self.targets)


class ForecasterByScan(Forecaster):
    """The same, with its loop rewritten as a `scan`"""

    def forward(self) -> Tensor:
        return F.mse_loss(rnncells.scan(self.step, self.xs, self.first)[0], self.targets)


def update(model: nn.Module, optimizer: torch.optim.Optimizer) -> Any:
    optimizer.zero_grad()
    (loss := model()).backward()
    optimizer.step()
    return loss, [p.grad for p in model.parameters()]


def seeded(kind: type[nn.Module]) -> nn.Module:
    torch.manual_seed(0)
    return kind()


def report(before: nn.Module, after: nn.Module, seconds: float) -> None:
    """The learning rate is zero, so that every call does the same work."""
    calls: dict[str, Any] = {
        name: functools.partial(update, model, torch.optim.Adam(model.parameters(), 0, fused=True))
        for name, model in {"before": before, "after": after}.items()
    }
    verify(calls["after"](), calls["before"](), 1e-3)
    old, new = (timing.median for timing in race(calls, seconds).values())
    name, shape = type(after).__name__, after.__doc__
    print(f"| {name} | {shape} | {old:.3g} | {new:.3g} | {old / new:.1f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each model and version")
    seconds = parser.parse_args().seconds
    print("| Model | Shape | Before, ms | After, ms | Speed |\n|---|---|--:|--:|--:|")
    for kind in (AttentionDecoder, RecurrentPPO, DualPathSeparator, Tagger, Forecaster):
        before = seeded(kind)
        report(before, rnncells.convert(copy.deepcopy(before)), seconds)
    report(seeded(Forecaster), seeded(ForecasterByScan), seconds)


if __name__ == "__main__":
    main()
