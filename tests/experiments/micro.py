"""A text and a model small enough to train in a fraction of a second."""

import random

from quadroute.experiments.contestants import find_contestants
from quadroute.experiments.corpus import load_corpus
from quadroute.experiments.settings import Settings
from quadroute.experiments.trainer import Trainer

OPTIONS = {"size": "micro", "batch": 8, "experts": 4, "steps": 12}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", str(value))]
WORDS = "the quick brown fox jumps over a lazy dog while seven wizards quietly box".split()  # noqa: SIM905


def write_text(path, seed=0):
    draw = random.Random(seed)
    path.write_text("".join(" ".join(WORDS[draw.randrange(9) :][:6]) + "\n" for _ in range(1500)))
    return path


def make_trainer(text, router, device="cpu", **options):
    settings = Settings(**{**OPTIONS, **options})
    corpus = load_corpus(settings, text).to(device)
    model = find_contestants(router)[0].build(settings, corpus, seed=0)
    return Trainer(model, corpus, settings, learning_rate=1e-2, seed=0)
