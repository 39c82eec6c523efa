"""The states of streams on three ranks. Run with the release 7d2ede9 on the path, this module records them."""

import itertools
import json

import torch.distributed as dist

from tests.ranks import on_ranks
from tests.releases import cases

STORED = cases.FIXTURES / "7d2ede9" / "streams.json"
STEPS = 3


def read(states=None):
    """For each stream, its state after a few steps, or else a saved one, and this rank's rows in each later step."""
    dist.init_process_group("gloo")
    found = {}
    for name in "streamed", "streamed mix":
        loader = cases.MODES[name](cases.classification).train_dataloader()
        if states:
            loader.load_state_dict(states[name])
        batches = iter(loader)
        list(itertools.islice(batches, 0 if states else STEPS))
        found[name] = loader.state_dict(), [batch.indices.tolist() for batch in batches]
    return found


def record():
    by_rank, recorded = on_ranks(3, read), {}
    for name, (state, _) in by_rank[0].items():
        steps = zip(*(rank[name][1] for rank in by_rank), strict=True)
        recorded[name] = {"state": state, "rest": list(itertools.chain(*steps))}
    STORED.write_text(json.dumps(recorded))


if __name__ == "__main__":
    record()
