"""The threads that serve a GPU, with CUDA itself stood in for. `test_cuda.py` has the real thing."""

import threading

import pytest
import torch

from lightning_text_buckets import MaxTokens, Seq2SeqDataModule
from tests.toys import pairs


@pytest.fixture
def pinning_threads(monkeypatch):
    threads = set()

    def pin_memory(tensor):
        threads.add(threading.current_thread())
        return tensor.clone()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    return threads


def loader():
    return Seq2SeqDataModule(pairs(200), batching=MaxTokens(128)).train_dataloader()


def test_a_look_at_a_batch_leaves_cuda_alone_until_the_program_has_started_it(pinning_threads, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for name in "is_available", "current_device":  # after either, a forked process cannot use CUDA
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("CUDA was touched"))
    looked_at = loader()
    next(iter(looked_at))
    assert not pinning_threads

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    list(looked_at)
    assert pinning_threads


def test_prefetched_batches_are_not_lost_on_resume_and_their_threads_end(request):
    unpinned = list(loader())
    threads = request.getfixturevalue("pinning_threads")
    first, resumed = loader(), loader()
    batches = iter(first)
    seen = [next(batches) for _ in range(3)]
    resumed.load_state_dict(first.state_dict())
    batches.close()
    torch.testing.assert_close([batch.inputs for batch in [*seen, *resumed]], [batch.inputs for batch in unpinned])
    assert threads
    assert threading.main_thread() not in threads
    for thread in threads:
        thread.join(10)
        assert not thread.is_alive()
