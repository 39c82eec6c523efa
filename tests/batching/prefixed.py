"""Rows that begin alike, and the slow, plain way to tell what they share."""

import numpy as np

from lightning_text_buckets.loading.inputs import PerToken
from lightning_text_buckets.loading.keys import find_prefixes
from lightning_text_buckets.store.columns import TokenColumn
from lightning_text_buckets.store.table import ExampleTable
from tests.batching.plans import batches_of, sequences_of

INPUTS = {"labels": PerToken("text", "labels", pad=-100, causal=True)}


class Rows:
    """Each row is a prompt, and an answer that is learned."""

    def __init__(self, pairs):
        self.ids = [[*prompt, *answer] for prompt, answer in pairs]
        self.stems = [list(prompt[:-1]) for prompt, _ in pairs]
        self.lengths = np.array([len(row) for row in self.ids], np.int32)
        labels = np.array([each for prompt, answer in pairs for each in (*[-100] * len(prompt), *answer)], np.int32)
        ids, starts = np.concatenate([[], *self.ids]).astype(np.int32), self.lengths.cumsum() - self.lengths
        column = TokenColumn(ids, starts, self.lengths, self.lengths, self.lengths == 0, {"labels": labels})
        self.table = ExampleTable({"text": column}, self.lengths, {}, str)
        self.prefixes = find_prefixes(self.table, INPUTS, np.arange(len(pairs)))

    def common(self, first, second):
        equal = [one == other for one, other in zip(self.stems[first], self.stems[second], strict=False)]
        return [*equal, False].index(False)

    def trie_size(self, rows):
        nodes = {tuple(self.stems[row][: end + 1]) for row in rows for end in range(len(self.stems[row]))}
        return len(nodes) + sum(len(self.ids[row]) - len(self.stems[row]) for row in rows)

    def check(self, policy, batch):
        """Each sequence holds the trie of its rows, and no more than the batch has room for."""
        sequences = sequences_of(batch)
        assert all(map(len, sequences))
        assert len(sequences) <= batch.size <= policy.max_tokens // batch.widths[0]
        expected = [each for rows in sequences for each in (0, *map(self.common, rows, rows[1:]))]
        assert batch.shared.tolist() == expected
        assert sum(map(self.trie_size, sequences)) == (self.lengths[batch.rows] - batch.shared).sum()
        assert max(map(self.trie_size, sequences), default=1) <= batch.widths[0]
        if isinstance(policy.width, int):
            assert batch.widths[0] <= policy.width

    def saving(self, plan):
        """Tokens of all rows ÷ tokens computed, with the padding."""
        real = sum(self.lengths[batch.rows].sum() for batch in batches_of(plan))
        return real / (plan.sizes * plan.widths[..., 0]).sum()


def branching(count, seed, longest=48):
    """Rows that fork anywhere. Some are equal, some begin others, and some have no prompt or no answer."""
    rng, pairs = np.random.default_rng(seed), []
    for _ in range(count):
        before = [token for part in pairs[rng.integers(len(pairs))] for token in part] if pairs else []
        row = before[: rng.integers(2 * len(before) + 1)] + rng.integers(3, size=rng.choice([0, 2, 20])).tolist()
        row = row[:longest] or [0]
        cut = max(len(row) - rng.choice([0, 1, 3, longest]), 1)
        pairs.append((row[:cut], row[cut:]))
    return pairs


def questions(passages, each, seed=0, *, system=0, passage=(60, 200), question=(5, 25)):
    """A system prompt, one of some passages, a question and a short answer, in random order."""
    rng = np.random.default_rng(seed)

    def text(bounds):
        return rng.integers(1, 1000, rng.integers(bounds[0], bounds[1] + 1)).tolist()

    start, texts = text((system, system)), [text(passage) for _ in range(passages)]
    pairs = [(start + texts[at] + text(question), text((2, 4))) for at in range(passages) for _ in range(each)]
    return [pairs[at] for at in rng.permutation(len(pairs))]
