"""Fine-tunes a pretrained GPT-2. One line makes it parallel.

torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import autosolve

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--batch", type=int, default=4, help="samples a step, over all ranks")
parser.add_argument("--seq", type=int, default=32)
parser.add_argument("--dropout", type=float, default=0.1)
flags = parser.parse_args()

torch.manual_seed(0)
tokens = AutoTokenizer.from_pretrained(flags.model)(flags.text.read_text(encoding="utf-8"), return_tensors="pt")
windows = tokens.input_ids[0].unfold(0, flags.seq, 1)
batches = [windows[torch.randint(len(windows), (flags.batch,))] for _ in range(flags.steps)]  # alike on every rank

dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], flags.dropout)
model = AutoModelForCausalLM.from_pretrained(flags.model, **dropouts).train()
model = autosolve.parallelize(model, (batches[0],), {"labels": batches[0]})  # the one added line
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

for step, ids in enumerate(batches, 1):
    ids = ids.to(model.device)
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if os.environ.get("RANK", "0") == "0":
        print(f"step {step} loss {loss.item():.6f}", flush=True)
