"""Makes the steps of an ordinary LightningModule right on batches that differ in size."""
