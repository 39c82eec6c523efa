"""What a causal language model learns: each token that has a label, from those before it."""

import math
from copy import copy
from dataclasses import dataclass
from typing import Any

from lightning_text_buckets.core.objective import Network, Results
from lightning_text_buckets.loading.batch import Batch
from lightning_text_buckets.tasks.seq2seq.objective import Generated, Generation

_LARGEST_EXPONENT = 88  # whose power still fits the float32 in which Lightning logs


@dataclass(frozen=True)
class CausalLM(Generation):
    """Logs ``perplexity``, beside the scores of generated texts."""

    name = "causal_lm"
    auto_class = "AutoModelForCausalLM"
    logits_per = "next token"

    def compare(self, net: Network, batch: Batch) -> tuple[list[Generated], list[list[str]]]:
        """Plain text among chats has no reference, and a chat of several rows has one."""
        references = batch.references or []
        if all(references) or not self.text_metrics:
            return super().compare(net, batch)
        scored, asked = [at for at, row in enumerate(references) if row], copy(batch)
        # The ranks of a sharded network generate together, so one that has nothing to score generates for a row too.
        asked.prompts = {key: rows[scored or [0]] for key, rows in (batch.prompts or {}).items()}
        ids = self.predict(net, asked)
        if not scored:
            return [], []
        generated = Generated(batch.indices[scored].tolist(), ids.tolist(), net.count_at_limit(asked, ids))
        return [generated], [references[at] for at in scored]

    def metrics(self, results: Results) -> dict[str, Any]:
        return {"perplexity": math.exp(min(results.loss, _LARGEST_EXPONENT))} | super().metrics(results)
