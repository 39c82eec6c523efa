"""Fine-tune an embedding model to find a department for each question. Needs the `hf` extra, and downloads 90 MB."""

import tempfile

import pytorch_lightning as pl
import torch

from lightning_text_buckets import EmbeddingDataModule, Predictor
from lightning_text_buckets.models import HuggingFaceModel

NAME = "sentence-transformers/all-MiniLM-L6-v2"
DESKS = {"card": "desk Amber", "loan": "desk Birch", "password": "desk Cedar", "transfer": "desk Delta"}
ASKED = ["Where is my {}?", "I need a new {}.", "My {} does not work.", "Please cancel my {}.", "Is this {} safe?"]
ROWS = [{"question": asked.format(topic), "desk": desk} for topic, desk in DESKS.items() for asked in ASKED]

if __name__ == "__main__":
    data = EmbeddingDataModule(ROWS, anchor="question", positive="desk", batch_size=4, tokenizer=NAME)
    model = HuggingFaceModel.from_data(data, NAME, lr=1e-4)
    pl.Trainer(max_epochs=2, devices=1, logger=False, enable_checkpointing=False).fit(model, data)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # SentenceTransformer(folder) loads it too
        desks = list(DESKS.values())
        question, *vectors = torch.tensor(Predictor.from_checkpoint(folder).predict(["I forgot my password.", *desks]))
    print("Ask", desks[(torch.stack(vectors) @ question).argmax()])
