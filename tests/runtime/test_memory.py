import torch

from quadroute.runtime import memory

LIKE, SIZE = torch.zeros(()), 2**20 + 3


def test_a_block_is_used_again_only_after_its_last_view_has_gone():
    first = memory.empty(LIKE, SIZE).fill_(1)
    address, view = first.data_ptr(), first[5:].numpy()
    del first
    second = memory.empty(LIKE, SIZE).fill_(2)
    assert second.data_ptr() != address and (view == 1).all()
    del view
    third = memory.empty(LIKE, SIZE)
    assert third.data_ptr() == address and (third == 1).all()
    assert memory.empty(LIKE, SIZE).data_ptr() not in (address, second.data_ptr())


def test_idle_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_MOST_IDLE", 10 * SIZE)
    for extra in range(6):
        memory.empty(LIKE, SIZE + extra)
    memory.empty(LIKE, 3 * SIZE)
    assert [(block.size - 64) // 4 - SIZE for block in memory._idle.values()] == [4, 5]
