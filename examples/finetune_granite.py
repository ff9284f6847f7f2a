"""Fine-tune Granite 3.1 1B on a text file, with its experts split among the processes.

torchrun --nproc-per-node 2 examples/finetune_granite.py notes.txt --out tuned
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import quadroute as qr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--out", default="tuned")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=512, help="in one process's batch")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
rank, ranks = mesh.get_local_rank(), mesh.size()

tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8-sig")).input_ids)
if len(ids) < ranks * options.tokens:
    parser.error(f"{options.text} has {len(ids)} tokens, and one step takes {ranks * options.tokens}")
batches = ids.unfold(0, ranks * options.tokens, ranks * options.tokens).unflatten(1, (ranks, 1, -1))

model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").train()
experts = qr.split_experts(model, max_tokens=options.tokens, mesh=mesh, redundant=4, capacity_factor=1.1)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, ignored_params=experts)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)  # 11 GB with the gradients; AdamW would double that

for step in range(options.steps):
    batch = batches[step % len(batches), rank].to(device)
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)

model.save_pretrained(options.out)  # every process joins in, and the first writes a stock checkpoint
if rank == 0:
    tokenizer.save_pretrained(options.out)
dist.destroy_process_group()
