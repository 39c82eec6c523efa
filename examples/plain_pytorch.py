"""The sampler and the collate over a dataset of your own, with no Lightning, stopped and resumed mid-epoch."""

import itertools

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_text_buckets import LengthBatchSampler, MaxTokens, PadCollate

lengths = torch.randint(3, 60, [500], generator=torch.Generator().manual_seed(0))
dataset = [{"ids": torch.randint(1, 100, [length]), "label": length % 2} for length in lengths.tolist()]
model = torch.nn.Sequential(torch.nn.EmbeddingBag(100, 16, padding_idx=0), torch.nn.Linear(16, 2))
optimizer = torch.optim.Adam(model.parameters())


def make_loader():
    # In a process group, each rank gets its own share.
    sampler = LengthBatchSampler(lengths, MaxTokens(1024))
    return StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollate({"ids": 0}))


def train(batches, rows_per_batch):
    rows = 0
    for batch in batches:
        # A sum over a constant weighs every row the same, whatever the size of its batch.
        loss = torch.nn.functional.cross_entropy(model(batch["ids"]), batch["label"], reduction="sum") / rows_per_batch
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        rows += len(batch["label"])
    return rows


if __name__ == "__main__":
    loader = make_loader()
    loader.batch_sampler.set_epoch(0)
    before = train(itertools.islice(loader, 5), len(dataset) / len(loader))

    resumed = make_loader()
    resumed.load_state_dict(loader.state_dict())
    after = train(resumed, len(dataset) / len(loader))
    print(f"{before} rows before the stop and {after} after it: {before + after} of {len(dataset)}")
