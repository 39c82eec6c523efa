"""A Hydra app of your own, with the data, batching and callbacks groups of lightning-text-buckets.

python train.py
python train.py batching=buckets data=classification data.val_fraction=0.1 'data.train={path: a.csv, encoding: latin-1}'
"""

import hydra
import lightning as L
from hydra.utils import instantiate


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    L.seed_everything(config.seed)
    data = instantiate(config.data)
    sizes = {"vocab_size": data.vocab_size, "num_classes": data.num_classes, "pad_id": data.pad_id}
    model = instantiate(config.model, net=sizes)
    callbacks = [instantiate(callback) for callback in config.callbacks.values()]
    trainer = instantiate(config.trainer, _partial_=True)(callbacks=callbacks)
    trainer.fit(model, datamodule=data)
    accuracy = trainer.callback_metrics["val/acc"].item()
    print(f"val/acc {accuracy:.3f}")
    return accuracy  # for a sweeper that optimises


if __name__ == "__main__":
    main()
