import pytest
import torch.distributed as dist

from lightning_text_buckets import LengthBatchSampler, MaxTokens
from tests.ranks import on_ranks
from tests.toys import rows_in


def make(**options):
    return LengthBatchSampler(range(1, 30), MaxTokens(64), **options)


def batches_in_a_group():
    early = make()
    alone = list(early)
    dist.init_process_group("gloo")
    own = list(make(rank=dist.get_rank(), world_size=2))
    for sampler in make(), early, make(world_size=2), make(rank=dist.get_rank()):
        assert (list(sampler), len(sampler), sampler.state_dict()["world_size"]) == (own, len(own), 2)
    assert list(make(world_size=1)) == alone
    with pytest.raises(ValueError, match="pass rank= too"):
        list(make(world_size=3))
    return own


@pytest.mark.ranks
def test_a_sampler_takes_its_rank_from_the_process_group():
    first, second = on_ranks(2, batches_in_a_group)
    assert rows_in(first + second) == list(range(29))
