"""Pre-train a tiny language model on two kinds of text: tokenised, packed, mixed, killed and resumed.

With MinIO running, and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set:

    python examples/language_model.py prepare
    torchrun --nproc-per-node 2 examples/language_model.py train --kill-at-step 25
    torchrun --nproc-per-node 3 examples/language_model.py train

The text is this project's own manual and source files, and a token is a byte.
"""

import argparse
import os
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import objds
from objds.torch import DataLoader, Dataset, Mix, Packed

ROOT = Path(__file__).parents[1]
FILES = {"prose": "docs/*.md", "code": "objds/sampling/*.py"}
WEIGHTS = {"prose": 0.7, "code": 0.3}
EOS, LENGTH, PACKS_A_STEP, WIDTH = 256, 128, 12, 32


def tokenize(path):
    """A document for each paragraph."""
    for paragraph in filter(None, path.read_bytes().split(b"\n\n")):
        yield {"input_ids": np.frombuffer(paragraph, np.uint8)}


def prepare(options):
    for name, pattern in FILES.items():
        attributes = [("input_ids", "uint16", (None,))]
        config = objds.DataConfig.from_url(
            f"{options.url}/{name}", attributes=attributes, max_object_size="16kB"
        )
        objds.ingest(
            tokenize, sorted(ROOT.glob(pattern)), config, workers=2, batched=False, write_id="bytes-1"
        )
        print(f"{name}: {config.get_length:,} documents")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(EOS + 1, WIDTH), torch.nn.Embedding(LENGTH, WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 1, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, EOS + 1)

    def forward(self, input_ids, position_ids):
        # A token sees as far back as its position says, and so stays within its document.
        back = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)
        hidden = (back < 0) | (back > position_ids[:, :, None])
        return self.head(self.layer(self.tokens(input_ids) + self.places(position_ids), hidden))


def report(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(options):
    dist.init_process_group("gloo")
    datasets = {name: Dataset(objds.DataConfig.from_url(f"{options.url}/{name}")) for name in FILES}
    mix = Mix(
        {name: Packed(one, "input_ids", LENGTH, "best_fit", EOS) for name, one in datasets.items()},
        WEIGHTS,
        length=options.steps * PACKS_A_STEP,
    )
    loader = DataLoader(mix, PACKS_A_STEP // dist.get_world_size(), shuffle=True)
    report(f"Passes over each source: { {name: round(count, 2) for name, count in mix.passes().items()} }")

    torch.manual_seed(0)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved["step"]
        report(f"Resuming after step {done} on {dist.get_world_size()} ranks")

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for step, batch in enumerate(loader, done + 1):
        logits, labels = parallel(batch["input_ids"], batch["position_ids"])[:, :-1], batch["labels"][:, 1:]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        # The mean over all ranks' tokens, so that a step is the same however many share it.
        totals = torch.stack([loss.detach(), (labels != -100).sum()])
        dist.all_reduce(totals)
        optimizer.zero_grad()
        (loss * dist.get_world_size() / totals[1]).backward()
        optimizer.step()
        report(f"Step {step}: loss {totals[0] / totals[1]:.3f} on {totals[1]:.0f} tokens")

        if dist.get_rank() == 0 and step % 10 == 0:
            unfinished = options.checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, unfinished)
            unfinished.replace(options.checkpoint)
        if step == options.kill_at_step:
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["prepare", "train"])
    parser.add_argument("--url", default="s3://objds/examples/text")
    parser.add_argument("--checkpoint", type=Path, default=Path("language-model.pt"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--kill-at-step", type=int, help="send every rank SIGKILL after this step")
    options = parser.parse_args()
    (prepare if options.command == "prepare" else train)(options)


if __name__ == "__main__":
    main()
