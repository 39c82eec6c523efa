"""What a causal language model learns: each token that has a label, from those before it."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_text_buckets.core.objective import Network, Results
from lightning_text_buckets.loading.batch import IGNORED_LABEL, Batch
from lightning_text_buckets.tasks.seq2seq.objective import Generation

_LARGEST_EXPONENT = 88  # whose power still fits the float32 in which Lightning logs


@dataclass(frozen=True)
class CausalLM(Generation):
    """Logs ``perplexity``, beside the scores of generated texts."""

    name = "causal_lm"
    auto_class = "AutoModelForCausalLM"
    logits_per = "next token"

    def loss(self, net: Network, batch: Batch) -> Tensor:
        scored = batch["labels"] != IGNORED_LABEL
        scored[:, 0] = False  # nothing comes before the first token to predict it
        return self.token_losses(net.logits_at(batch, scored.roll(-1, 1)), batch["labels"], scored, net.training)

    def metrics(self, results: Results) -> dict[str, Any]:
        return {"perplexity": math.exp(min(results.loss, _LARGEST_EXPONENT))} | super().metrics(results)
