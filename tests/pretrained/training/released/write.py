"""How these folders were written, by quadroute 0.1.0. Do not run it with a later version."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import quadroute as qr

SIZES = {"vocab_size": 24, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "num_experts_per_tok": 2}
SIZES |= {"num_local_experts": 6, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
CASES = [
    ("granitemoe", "latin", {}),
    ("mixtral", "latin", {"candidates": 4, "prior": 0.5}),
    ("gpt_oss", "quantile", {}),
    ("granitemoe", "switch", {}),
    ("granitemoe", "hash-balanced", {}),
    ("granitemoe", "simplex", {}),
]

for family, router, options in CASES:
    torch.manual_seed(0)
    ids = (torch.rand(4, 12) ** 3 * 24).long()
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES))
    qr.pretrained.swap_routers(model, router, token_counts=qr.count_tokens(ids, 24), seed=3, **options)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    qr.attach(model, optimizer)
    for _ in range(10):
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = Path(__file__).parent / f"{family}-{router}"
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    save_file({"ids": ids, "logits": model.eval()(ids).logits}, folder / "expected.bin")
