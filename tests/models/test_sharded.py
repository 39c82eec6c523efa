"""Under `fully_shard` and tensor parallelism, on real ranks, the results are those of one process."""

import os
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from pytorch_lightning.strategies import ModelParallelStrategy

from lightning_text_buckets import (
    BudgetFinder,
    ClassificationDataModule,
    FixedSize,
    LRFinder,
    OrderedPredictions,
    PaddingMonitor,
    Seq2SeqDataModule,
)
from lightning_text_buckets.datamodules.lightning_state import TrainerRun
from lightning_text_buckets.loading.feed import OtherRankFailed
from lightning_text_buckets.models import TransformerClassifier, TransformerSeq2Seq
from tests.callbacks.learners import Recorder
from tests.models.pretrained import save_tiny
from tests.ranks import backend, make_trainer, on_ranks
from tests.toys import Toy, labelled, pairs, rows_in

fsdp = pytest.importorskip("torch.distributed.fsdp")
pytestmark = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="needs a torch with fully_shard")


def parallel_trainer(tensor_parallel=1, **options):
    if processes := int(os.environ.get("TEST_RANKS", 0)):
        sizes = processes // tensor_parallel, tensor_parallel
        options["strategy"] = ModelParallelStrategy(*sizes, process_group_backend=backend())
    return make_trainer(**options)


def sharded(kind, root):
    """The class with each of its layers sharded, and then the submodule `root`."""

    class Sharded(kind):
        def configure_model(self):
            if self.device_mesh is None or isinstance(self.get_submodule(root), fsdp.FSDPModule):
                return
            layers = [layer for each in self.modules() if isinstance(each, torch.nn.ModuleList) for layer in each]
            for module in *layers, self.get_submodule(root):
                fsdp.fully_shard(module, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Sharded


def data_for(seq2seq, **options):
    """On two ranks the third row of evaluation leaves one with filler. Training takes one step on all rows."""
    module, rows = (Seq2SeqDataModule, pairs(8)) if seq2seq else (ClassificationDataModule, labelled(8))
    splits = dict.fromkeys(["val", "test", "predict"], rows[:3])
    return module(rows, **splits, batching=FixedSize(8), eval_batching=FixedSize(1), **options)


def end_at_different_times(model, batches):
    """Draw weights until the first two rows begin differently, and make one of those tokens EOS."""
    settings, name = (
        (model.net.generation_config, "eos_token_id") if hasattr(model, "net") else (model.hparams, "eos_id")
    )
    for _ in range(100):
        first, second = (model.predict_step(batch, 0)[0].tolist() for batch in batches[:2])
        if own := [token for token in first[:2] if token not in second]:
            return setattr(settings, name, own[0])
        for weights in model.parameters():
            if weights.ndim > 1:
                weights.data.normal_(std=0.5)
    pytest.fail("all rows decode alike")


def cases(folders):
    small = {"width": 8, "heads": 2, "dropout": 0.0}
    yield sharded(TransformerClassifier, "").from_data(data := data_for(False), **small), data
    model = sharded(TransformerSeq2Seq, "").from_data(data := data_for(True), **small, max_new_tokens=5)
    yield model, data
    for folder, seq2seq, root in folders:
        from lightning_text_buckets.models import HuggingFaceModel

        data = data_for(seq2seq, tokenizer=folder)
        yield sharded(HuggingFaceModel, root).from_data(data, folder, max_new_tokens=5), data


def run_all(folders):
    results = []
    torch.manual_seed(0)
    made = list(cases(folders))
    for model, data in made:  # before the process group starts, while a loader has all rows
        if isinstance(data, Seq2SeqDataModule):
            end_at_different_times(model, list(data.predict_dataloader()))
    for model, data in made:
        gatherer = OrderedPredictions()
        trainer = parallel_trainer(max_epochs=1, callbacks=[gatherer])
        trainer.fit(model, data)
        metrics = {name: value.item() for name, value in trainer.callback_metrics.items() if "val" in name}
        metrics |= trainer.test(model, data, verbose=False)[0]
        trainer.predict(model, data)
        results.append((metrics, gatherer.predictions))
    return results


@pytest.mark.ranks
def test_every_model_trains_validates_tests_and_predicts_as_one_process_does():
    folders = []
    if find_spec("transformers"):
        bert = save_tiny("bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        bart = save_tiny("bart", dropout=0.0, forced_eos_token_id=None, tie_word_embeddings=False)
        folders = [(bert, False, "net"), (bart, True, "net"), (bart, True, "")]
    alone = run_all(folders)
    for (_, texts), seq2seq in zip(alone, [False, True, *(each[1] for each in folders)], strict=True):
        assert not seq2seq or len({len(text.split()) for text in texts}) > 1
    for results in on_ranks(2, run_all, folders, timeout=120):
        for (metrics, predictions), (expected, expected_predictions) in zip(results, alone, strict=True):
            assert metrics == pytest.approx(expected, rel=1e-4)
            assert predictions == expected_predictions


def resume_shards():
    """The groups of a resumed optimizer, where the run began with one as those of 0.1 did, and with today's."""

    class Sharded(sharded(TransformerClassifier, "")):
        configure_optimizers = TransformerClassifier.configure_optimizers

    def fit(epochs, ckpt_path=None):
        data, trainer = data_for(False), parallel_trainer(max_epochs=epochs, logger=Recorder(), log_every_n_steps=1)
        trainer.fit(Sharded.from_data(data, width=8), data, ckpt_path=ckpt_path)
        assert trainer.callback_metrics["train/grad_norm"] > 0
        return trainer

    with patch("lightning_text_buckets.models.optimization.parameter_groups", lambda model: model.parameters()):
        fit(1).save_checkpoint("one.ckpt")
    fit(1).save_checkpoint("two.ckpt")
    return [len(fit(2, path).optimizers[0].param_groups) for path in ("one.ckpt", "two.ckpt")]


@pytest.mark.ranks
def test_shards_resume_with_the_groups_that_they_were_saved_with():
    assert on_ranks(2, resume_shards) == [[1, 2]] * 2


class Replicated(Toy):
    """The processes of a tensor-parallel group get the same batches, however the model is divided among them."""

    def configure_model(self):
        if not isinstance(self.head, fsdp.FSDPModule):
            fsdp.fully_shard(self.head, mesh=self.device_mesh["data_parallel"])


def run_in_groups(tensor_parallel):
    found, rows = {}, pairs(40)
    tokenizer = Seq2SeqDataModule(rows).tokenizers["source"]
    stream = Seq2SeqDataModule(rows, streaming=True, tokenizer=tokenizer, batching=FixedSize(5))
    model, logger = Replicated(), Recorder()
    callbacks = [PaddingMonitor(), BudgetFinder(), LRFinder()]
    trainer = parallel_trainer(tensor_parallel, max_epochs=1, logger=logger, callbacks=callbacks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, stream)
    skipped = [str(each.message).split()[0] for each in caught if "ModelParallelStrategy" in str(each.message)]
    assert skipped == ["BudgetFinder", "LRFinder"] or not trainer.is_global_zero
    found["scales"] = [batch.loss_scale for batch in model.batches]
    found["logged"] = {
        name: value for name, value in logger.lines[-1].items() if "efficiency" in name or "shapes" in name
    }

    run = TrainerRun(trainer)
    found["gathered"] = run.gather(run.rank)
    is_last = trainer.global_rank == trainer.world_size - 1
    with pytest.raises((OtherRankFailed, OSError), match="missing"), run.failing_together():
        Path("missing.txt" if is_last else ".").stat()

    # A bare loader follows the Trainer's ranks, and resumes although this strategy reads the checkpoint late.
    model, data = Replicated(schedule=True), Seq2SeqDataModule(rows, test=rows[:7], batching=FixedSize(5))
    trainer = parallel_trainer(tensor_parallel, max_steps=2)
    trainer.fit(model, data.train_dataloader())
    trainer.save_checkpoint(path := f"{tensor_parallel}.ckpt")
    trainer.strategy.barrier()
    parallel_trainer(tensor_parallel, max_epochs=1).fit(model, data.train_dataloader(), ckpt_path=path)
    found["rows"] = rows_in(model.batches)

    class Counting(TransformerSeq2Seq):
        def configure_model(self):
            pass

        def metrics_of(self, results):
            return {"rows": len(results.references)}

    counting = Counting.from_data(data, width=8, max_new_tokens=1)
    found["scored"] = parallel_trainer(tensor_parallel).test(counting, data, verbose=False)[0]["test/rows"]
    return found


@pytest.mark.ranks
def test_tensor_parallelism_changes_nothing_of_the_data():
    first, second = on_ranks(2, run_in_groups, 1)
    for found, expected in zip(on_ranks(4, run_in_groups, 2), [first, first, second, second], strict=True):
        assert found == expected
    assert sum(first["scales"] + second["scales"]) == pytest.approx(2 * len(first["scales"]))
    assert sorted(first["rows"] + second["rows"]) == list(range(40))
    assert (first["gathered"], first["scored"]) == ([0, 1], 7)
