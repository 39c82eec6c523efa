"""Counts the rows of gsm8k whose ids or labels under `CausalLMDataModule` are not those of TRL's `SFTTrainer`.

    python -m benchmarks.labels [--data ../shared] [--tokenizer NAME]

Each side's rows are read from its own training loader. A difference is told by the tokens that only one side learns.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import datasets
import transformers
import trl

from benchmarks.side_by_side import quiet_on_one_thread
from lightning_text_buckets import CausalLMDataModule, FixedSize


def completions(problems, prompt="{}", completion="{}"):
    return [
        {"prompt": prompt.format(each["question"]), "completion": completion.format(each["answer"])}
        for each in problems
    ]


def turns(problem):
    return [{"role": "user", "content": problem["question"]}, {"role": "assistant", "content": problem["answer"]}]


def cases(problems):
    """For each case: our rows, TRL's if they are others, and its options."""
    chats = [{"messages": turns(each)} for each in problems]
    longer = [
        {"messages": turns(one) + turns(other)} for one, other in zip(problems[::2], problems[1::2], strict=False)
    ]
    in_two = [{"prompt": turns(each)[:1], "completion": turns(each)[1:]} for each in problems]
    return {
        "Prompt and completion, as published": (completions(problems), None, {}),
        "A line break ends the prompt": (completions(problems, "{}\n"), None, {}),
        "A space ends the prompt": (completions(problems, "{} Answer: "), None, {}),
        "A space starts the completion": (completions(problems, "{} Answer:", " {}"), None, {}),
        "Prompt and completion, `max_length=128`": (completions(problems, "{}\n"), None, {"max_length": 128}),
        "Chats, TRL's default": (chats, None, {}),
        "Chats, `assistant_only_loss=True`": (chats, None, {"assistant_only_loss": True}),
        "Chats of two answers, `assistant_only_loss=True`": (longer, None, {"assistant_only_loss": True}),
        "Chats, given to TRL as prompt and completion": (chats, in_two, {}),
    }


def as_lists(batch):
    """The ids and labels of each row. Nothing predicts a first token, so its label is left out."""
    rows = zip(batch["input_ids"], batch["labels"], batch["attention_mask"].bool(), strict=True)
    return [(ids[real].tolist(), labels[real].tolist()[1:]) for ids, labels, real in rows]


def ours(rows, name, folder, max_length):
    columns, batching = {column: column for column in rows[0]}, FixedSize(64)
    data = CausalLMDataModule(
        rows, **columns, tokenizer=name, batching=batching, max_length=max_length, cache_dir=folder
    )
    numbered = (zip(batch.indices.tolist(), as_lists(batch), strict=False) for batch in data.train_dataloader())
    return [row for _, row in sorted(each for batch in numbered for each in batch)]


def theirs(rows, tokenizer, folder, options):
    """TRL drops a row that truncation leaves with no label. A further column tells which rows are left."""
    shape = dict.fromkeys(["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"], 2)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), head_dim=2, **shape))
    arguments = trl.SFTConfig(folder, use_cpu=True, report_to="none", train_sampling_strategy="sequential", **options)
    dataset = datasets.Dataset.from_list([row | {"number": number} for number, row in enumerate(rows)])
    trainer = trl.SFTTrainer(net, arguments, train_dataset=dataset, processing_class=tokenizer)
    loaded = [row for batch in trainer.get_train_dataloader() for row in as_lists(batch)]
    return dict(zip(trainer.train_dataset["number"], loaded, strict=True))


def difference(our_row, their_row, tokenizer):
    if their_row is None:
        return "TRL drops the row"
    if our_row[0] != their_row[0]:
        return "other ids"
    pairs = [pair for pair in zip(our_row[1], their_row[1], strict=True) if pair[0] != pair[1]]
    only_ours, only_theirs = ([label for label in side if label >= 0] for side in zip(*pairs, strict=True))
    found = {"we learn": only_ours, "TRL learns": only_theirs}
    return " and ".join(f"only {who} {tokenizer.decode(ids)[:24]!r}" for who, ids in found.items() if ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    quiet_on_one_thread()
    lines = (options.data / "corpora" / "gsm8k" / "test.jsonl").read_text(encoding="utf-8").splitlines()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    print(f"| Case | Rows | Rows that differ | How, by the first 24 characters |\n|---{'|---:' * 2}|---|")
    for title, (rows, their_rows, setting) in cases(list(map(json.loads, lines))).items():
        with tempfile.TemporaryDirectory() as folder:
            our_side = ours(rows, options.tokenizer, folder, setting.get("max_length", trl.SFTConfig.max_length))
            their_side = theirs(their_rows or rows, tokenizer, folder, setting)
        pairs = ((row, their_side.get(number)) for number, row in enumerate(our_side))
        kinds = Counter(difference(one, other, tokenizer) for one, other in pairs if one != other)
        told = "; ".join(f"{count}: {kind}" for kind, count in kinds.most_common(3))
        print(f"| {title} | {len(our_side)} | {kinds.total()} | {told} |", flush=True)


if __name__ == "__main__":
    main()
