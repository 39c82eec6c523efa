import pytest
import torch

from lightning_text_buckets import BudgetFinder
from tests.callbacks.learners import Learner, make_data, train


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_search_finds_what_fits_on_a_gpu():
    per_token = torch.cuda.mem_get_info()[0] // 300

    class Hungry(Learner):
        def training_step(self, batch, batch_idx):
            torch.empty(per_token * batch["input_ids"].numel(), dtype=torch.uint8, device=self.device)
            return super().training_step(batch, batch_idx)

    finder = BudgetFinder(search=True)
    assert train(Hungry(), make_data(), finder, accelerator="cuda", precision="16-mixed")["steps"]
    assert 150 < finder.max_tokens < 300
