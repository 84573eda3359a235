"""Sorts strings of digits with a GNMTEncoder and an attention decoder, which raw_rnn fuses."""

import plotting
import torch
import torch.nn.functional as F
from torch import nn
from tqdm import trange

import rnncells

END, START, LONGEST, HIDDEN = 10, 11, 10, 64


class Sorter(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, HIDDEN)
        self.encoder = rnncells.GNMTEncoder(HIDDEN, HIDDEN, num_layers=3, cell_type="gru")
        self.decoder = rnncells.GRUCell(HIDDEN, HIDDEN)
        self.head = nn.Linear(2 * HIDDEN, 11)

    def forward(self, digits, lengths, answers=None):
        """Logits (B, steps, 11) and attention weights. Training feeds back the right answers."""
        memory, states = self.encoder(self.embed(digits), lengths=lengths)
        padding = torch.arange(digits.shape[1]) >= lengths[:, None]

        def loop_fn(time, output, state, _):
            if output is None:
                start = self.embed(torch.full_like(lengths, START))
                return lengths < 0, start, states[-1], None, None
            scores = (memory @ output[..., None])[..., 0].masked_fill(padding, -torch.inf)
            weights = scores.softmax(1)
            logits = self.head(torch.cat([output, (weights[:, None] @ memory)[:, 0]], 1))
            token = logits.argmax(1) if answers is None else answers[:, time - 1]
            finished = (token == END) | (time > LONGEST)
            return finished, self.embed(token), state, (logits, weights), None

        emits, _, _ = rnncells.raw_rnn(self.decoder, loop_fn)
        return [emit.transpose(0, 1) for emit in emits]


def problems(count):
    """Digits, their lengths, and the answers; both are padded with END."""
    lengths = torch.randint(1, LONGEST + 1, (count,))
    digits = torch.randint(10, (count, LONGEST + 1))
    digits = rnncells.sequence_mask(digits, lengths, END, batch_first=True)
    return digits, lengths, digits.sort().values


def spell(tokens):
    return "".join("0123456789."[token] for token in tokens).partition(".")[0]


def main():
    options = plotting.options(__doc__, steps=600, plot="seq2seq.png")
    torch.manual_seed(0)
    model, losses = Sorter(), []
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)
    for _ in (progress := trange(options.steps)):
        digits, lengths, answers = problems(64)
        logits, _ = model(digits, lengths, answers)
        wanted = rnncells.sequence_mask(answers, lengths + 1, -100, batch_first=True)
        loss = F.cross_entropy(logits.mT, wanted[:, : logits.shape[1]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix_str(f"loss {losses[-1]:.3f}", refresh=False)

    digits, lengths, answers = problems(500)
    with torch.no_grad():
        logits, weights = model.eval()(digits, lengths)
    guesses, row = [spell(tokens) for tokens in logits.argmax(2)], lengths.argmax()
    right = sum(guess == spell(answer) for guess, answer in zip(guesses, answers, strict=True))
    print(f"{spell(digits[row])} -> {guesses[row]}\nsorted exactly: {right} of 500")
    curve, attention = plotting.figure(1, 2)
    curve.semilogy(losses)
    curve.set(xlabel="step", ylabel="loss")
    attention.imshow(weights[row, : max(1, len(guesses[row])), : lengths[row]])
    attention.set_xticks(range(lengths[row]), list(spell(digits[row])))
    attention.set_yticks(range(len(guesses[row])), list(guesses[row]))
    attention.set(xlabel="input", ylabel="output", title="attention")
    plotting.save(curve, options.plot)


if __name__ == "__main__":
    main()
