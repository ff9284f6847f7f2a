"""Tiny models with swapped routers, and batches for them."""

import torch

import quadroute as qr
from quadroute.pretrained import swap_routers
from tests.pretrained.tiny import tiny_model

COUNTS = 10_000 // torch.arange(1, 265) ** 2


def swapped(family="mixtral", router="latin", **options):
    return swap_routers(tiny_model(family), router, token_counts=COUNTS, **options)


def routers(model):
    return [module for module in model.modules() if isinstance(module, qr.Router)]


def batch(seed, length=12, device="cpu"):
    """Frequent ids, whose routes depend on position, with the first row padded on the left."""
    ids = torch.randint(6, (3, length), generator=torch.Generator().manual_seed(seed)).to(device)
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
