import warnings

import torch.distributed as dist

from lightning_text_buckets import LengthBatchSampler, MaxTokens
from tests.ranks import on_ranks


def make(**options):
    return LengthBatchSampler(range(1, 30), MaxTokens(64), **options)


def warnings_of(make_sampler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sampler = make_sampler()
        assert list(sampler) == list(sampler)
    return [str(warning.message) for warning in caught]


def warnings_in_a_group():
    early, alone = make(), warnings_of(make)
    dist.init_process_group("gloo")
    assert alone == warnings_of(lambda: make(rank=0, world_size=1)) == []
    assert warnings_of(lambda: make(rank=dist.get_rank(), world_size=2)) == []
    return list(map(warnings_of, [make, lambda: early, lambda: make(world_size=2), lambda: make(rank=0)]))


def test_a_sampler_that_was_not_told_its_rank_warns_once_in_a_process_group():
    for rank in on_ranks(2, warnings_in_a_group):
        for (message,) in rank:
            assert "rank=torch.distributed.get_rank(), world_size=" in message
