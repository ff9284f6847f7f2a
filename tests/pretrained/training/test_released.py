from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from quadroute.pretrained import load_swapped

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("released/*/config.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_that_the_first_release_saved_gives_the_same_logits(folder, tmp_path):
    expected, model = load_file(folder / "expected.bin"), load_swapped(folder)
    model.save_pretrained(tmp_path)
    for each in (model, load_swapped(tmp_path)):
        assert_close(each(expected["ids"]).logits, expected["logits"], rtol=1e-4, atol=1e-4)
    model.train()(expected["ids"], labels=expected["ids"]).loss.backward()
