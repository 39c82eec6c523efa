"""A batching policy of your own: batches of like length that never mix languages.

Run it with `python examples/custom_policy.py`.
"""

from dataclasses import dataclass

import numpy as np

from lightning_text_buckets import BatchingPolicy, LengthBatchSampler, MaxTokens


@dataclass(frozen=True, eq=False)
class OneLanguage(BatchingPolicy):
    languages: np.ndarray  # one for each row
    max_tokens: int

    def group(self, lengths, rng):
        batches = []
        for language in np.unique(self.languages):
            rows = np.flatnonzero(self.languages == language)
            batches += [rows[batch] for batch in MaxTokens(self.max_tokens).group(lengths[rows], rng)]
        return batches


def main():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 60, size=200)
    languages = rng.choice(["de", "en", "fr"], size=200)
    policy = OneLanguage(languages, max_tokens=1024)

    # The sampler shares the batches among the ranks, and gives each the same number of steps.
    for rank in range(2):
        for step, rows in enumerate(LengthBatchSampler(lengths, policy, rank=rank, world_size=2)):
            spoken = ", ".join(np.unique(languages[rows]))
            print(f"rank {rank}, step {step}: {len(rows)} rows in {spoken}, padded to {lengths[rows].max()}")


if __name__ == "__main__":
    main()
