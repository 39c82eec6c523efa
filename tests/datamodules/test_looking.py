from lightning_text_buckets import ClassificationDataModule, FixedSize, Seq2SeqDataModule

PAIRS = [{"source": "one two", "target": "eins", "id": "a\x1b"}, {"source": "one", "target": "eins zwei", "id": "b"}]
IN_ORDER = FixedSize(2, shuffle=False)


def test_a_batch_knows_its_split_and_prints_in_one_line():
    data = Seq2SeqDataModule(PAIRS, PAIRS, PAIRS, PAIRS, extras=["id"], transform=lambda batch: (batch.split, batch))
    for name in "train", "val", "test", "predict":
        ((split, batch),) = getattr(data, f"{name}_dataloader")()
        assert split == name
    assert repr(batch) == "Batch(predict, 2 rows, input_ids=[2, 3], attention_mask=[2, 3], loss_scale=1, extras=['id'])"


def test_decode_takes_a_row_several_or_a_batch():
    data = Seq2SeqDataModule(PAIRS, predict=PAIRS, batching=IN_ORDER)
    (batch,) = data.train_dataloader()
    labels = batch["labels"]
    for several in batch, labels, labels.tolist(), list(labels), labels.numpy():
        assert data.decode(several) == ["eins", "eins zwei"]
    assert (data.decode(labels[0]), data.decode([])) == ("eins", "")
    assert data.decode(next(iter(data.predict_dataloader()))) == ["one two", "one"]


def test_a_preview_marks_what_the_loss_ignores(capsys):
    Seq2SeqDataModule(PAIRS, extras=["id"], batching=IN_ORDER).preview(1)
    assert capsys.readouterr().out.splitlines() == [
        "train, row 0",
        "  input_ids  one two <eos>",
        "  labels     eins <eos> ⟦1 × padding⟧",
        r"  id         'a\x1b'",
        "",
        "What the loss ignores is in ⟦ ⟧.",
    ]


def test_a_preview_names_classes_and_moves_no_loader(capsys):
    data = ClassificationDataModule(PAIRS, text="source", label="target", task="multilabel", label_separator=" ")
    loader = data.train_dataloader()
    before = loader.state_dict()
    data.preview()
    assert "labels     ['eins', 'zwei']" in capsys.readouterr().out
    assert loader.state_dict() == before
