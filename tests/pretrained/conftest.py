from functools import cache

import pytest

from quadroute.pretrained.model.batches import Batches
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.streaming import Stream
from tests.pretrained.tiny import prose, random_windows, save, tiny_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a family's tiny model. Tests share it, so they must not change it."""
    return cache(lambda family: save(tiny_model(family), tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(prose(40_000))
    return path


@pytest.fixture
def last_layer(saved, device):
    """A family's last layer, run as far as its experts on 512 random tokens."""

    def build(family):
        stream, layers = Stream(Checkpoint(saved(family)), device), []
        batches = Batches.of(random_windows(*[64] * 8), device)
        stream.walk(
            batches,
            "",
            lambda layer: layers.append(layer) or layer.rest,
            after=(1, stream.embed(batches.ids)),
        )
        return layers[0]

    return build
