"""Train a small PyTorch language model with tied weights on several ranks.

    pynccl run -n 2 train_torch.py --steps 20 --checkpoint model.pt
    pynccl run -n 4 train_torch.py --steps 40 --checkpoint model.pt     (goes on from step 20)

Every rank has the whole model and an equal share of each batch. Only rank 0 touches the checkpoint,
so the machines need no shared folder. If PyTorch cannot use your GPUs, set PYNCCL_BACKEND=host.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import pynccl

WORDS, WIDTH, BATCH = 17, 16, 24
LARGEST_NORM = 1.0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.hidden = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight

    def forward(self, words):
        return self.head(torch.tanh(self.hidden(self.embed(words))))


def batch(step):
    """Words, and the word that follows each. They depend only on the step."""
    words = torch.randint(WORDS, (BATCH,), generator=torch.Generator().manual_seed(step))
    return words, (3 * words + 1) % WORDS


def train(comm, steps, checkpoint):
    if BATCH % comm.size:
        raise SystemExit(f"the number of ranks must divide the batch size, {BATCH}")
    device = str(comm.device)
    model = Model().to(device)  # with other random weights on each rank
    optimizer, first = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), 0

    progress = None
    if comm.rank == 0 and checkpoint.exists():
        progress = torch.load(checkpoint, map_location="cpu")
        model.load_state_dict(progress.pop("model"))
    state = model.state_dict()  # it has the tied weight under both names
    comm.broadcast(state, out=state)
    if progress := comm.broadcast_object(progress):
        optimizer.load_state_dict(progress["optimizer"])
        first = progress["step"]

    for step in range(first, steps):
        words, targets = (each[comm.rank :: comm.size].to(device) for each in batch(step))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words), targets)
        loss.backward()
        # The ranks match the gradients by name, so their order cannot matter.
        gradients = {name: each.grad for name, each in model.named_parameters()}
        comm.all_reduce(gradients, "avg", out=gradients)
        # Clipped after the average, so that all ranks see the same norm.
        nn.utils.clip_grad_norm_(model.parameters(), LARGEST_NORM)
        optimizer.step()
        mean_loss = comm.all_reduce(loss.item(), "avg")
        if comm.rank == 0:
            print(f"step {step}: loss {mean_loss:.6f}")

    if comm.rank == 0:
        progress = {"model": state, "optimizer": optimizer.state_dict(), "step": max(first, steps)}
        torch.save(progress, unfinished := checkpoint.with_name(checkpoint.name + ".new"))
        unfinished.replace(checkpoint)  # so that a crash leaves the old one whole


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--checkpoint", type=Path, default="model.pt")
    arguments = parser.parse_args()
    with pynccl.init() as comm:
        torch.manual_seed(comm.rank)
        train(comm, arguments.steps, arguments.checkpoint)


if __name__ == "__main__":
    main()
