"""The DataLoader that the DataModules return."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from lightning_text_buckets.common.states import check_version
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.loading.feed import Feed, Position
from lightning_text_buckets.loading.generators import kept_generators, seed_generators

STATE_VERSION = 2
_MOST_AHEAD = 256  # a finder transforms all batches of an optimizer step before it takes the first


class TextLoader(DataLoader[Any]):
    """Hands out a feed's batches, applies the user's transform, and remembers what it handed out.

    Attributes:
        name: The name of this set in ``NamedSets``, or None.
        scale_loss: The DataModule's option, for the Trainer that uses this loader.
        loaded_state: What ``load_state_dict`` was last given.
        seconds_waited: Time that the consumer has spent waiting for batches, in all.
    """

    sampler: Feed

    def __init__(
        self,
        dataset: Any,
        *,
        sampler: Feed | None,
        transform: Callable[[Batch], Any] | None = None,
        name: str | None = None,
        scale_loss: bool | None = None,
        **rebuilt: Any,  # to predict, Lightning rebuilds a loader with DataLoader's arguments
    ) -> None:
        feed: Feed = rebuilt["batch_sampler"].sampler if sampler is None else sampler
        # No worker is ever started. These values keep Lightning from advising the user to add some.
        super().__init__(dataset, batch_size=None, sampler=feed, num_workers=2, persistent_workers=True)
        if feed.training:
            # DeepSpeed's set-up reads a batch size here, for its log. One item of the feed is a whole batch.
            vars(self)["batch_sampler"] = BatchSampler(feed, 1, drop_last=False)
        self.transform = transform
        self.name, self.scale_loss = name, scale_loss
        self.loaded_state: dict[str, Any] = {}
        self.seconds_waited = 0.0
        self._recent: deque[tuple[int, Batch]] = deque(maxlen=4)
        self._transformed: deque[tuple[Any, Batch]] = deque(maxlen=_MOST_AHEAD)

    def check_worker_number_rationality(self) -> None:
        """There are no workers to check."""

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.sampler.run.on_iter(self)
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        # A generator, since Lightning calls iter() before it sets the epoch and masks errors raised there.
        asked = time.perf_counter()
        feed = self.sampler
        epoch, first = start = feed.start()
        following = Position(epoch if feed.epoch_is_set else epoch + 1, 0)
        feed.next = following
        on_next_batch = feed.run.on_next_batch if feed.training else lambda: None
        on_next_batch()
        for step, batch in enumerate(feed.batches(start), first):
            feed.reached = Position(epoch, step + 1)
            self._recent.append((step, batch))
            transformed = self.apply_transform(batch, feed.transform_key(Position(epoch, step)))
            while len(self._transformed) > len(self._recent):
                self._transformed.popleft()
            self.seconds_waited += time.perf_counter() - asked
            yield transformed
            asked = time.perf_counter()
            on_next_batch()
        feed.reached = Position(epoch + 1, 0)

    def apply_transform(self, batch: Batch, seed_key: str | None = None) -> Any:
        """Return what the model is given for ``batch``."""
        given = self.sampler.run.adapt(batch)
        if self.transform is not None:
            # On the consumer's thread, so that a transform that draws random numbers is reproducible.
            with kept_generators() if seed_key else nullcontext():
                if seed_key:
                    seed_generators(seed_key)
                given = self.transform(replace(given, inputs=dict(given.inputs)))
        self._transformed.append((given, batch))
        return given

    def batch_behind(self, given: Any) -> Batch | None:
        """The batch that the transform has lately made ``given`` of, if any."""
        return next((batch for each, batch in reversed(self._transformed) if each is given), None)

    def batch_at(self, batch_idx: int) -> Batch:
        """The batch lately handed out as step ``batch_idx``, as it was before the transform, on the CPU."""
        for step, batch in reversed(self._recent):
            if step == batch_idx:
                return batch
        raise LookupError(f"batch {batch_idx} is not among the last {self._recent.maxlen} of this loader")

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed out, or that which ``set_epoch`` has chosen since."""
        return {"version": STATE_VERSION, **self.sampler.state_at(self.sampler.reached or self.sampler.next)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        check_version(state_dict, STATE_VERSION, "loader state")
        self.sampler.reached, self.loaded_state = None, state_dict
        self.sampler.next = self.sampler.restore(state_dict)
