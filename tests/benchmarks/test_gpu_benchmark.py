import pytorch_lightning as pl
from torch._dynamo.utils import counters

from benchmarks import gpu


def printed_rows(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.strip("| ").split(" | ") for line in lines if line.startswith("| ") and "Speed-up" not in line]


def test_the_lines_of_the_step_run_at_toy_size(capsys):
    with pl.utilities.seed.isolate_rng():
        gpu.main(["--toy", "--models", "step"])
    rows = printed_rows(capsys)
    assert len(rows) == 12
    assert all(float(speed.replace(",", "")) > 0 for _, speed, *_ in rows)
    assert [ours for title, *_, ours, _ in rows if title.startswith("`MaxTokens`")] == ["0"] * 4


def test_it_runs_at_toy_size(capsys):
    graphs = counters["stats"]["unique_graphs"]
    with pl.utilities.seed.isolate_rng():
        gpu.main(["--toy", "--models", *gpu.MODELS])
    rows = printed_rows(capsys)
    assert len(rows) == 22
    assert sum(title.startswith("`Packed`") for title, *_ in rows) == 3
    for title, speed, _, padding, waiting, _, shapes in rows:
        assert float(speed.replace(",", "")) > 0
        assert 0 <= float(padding[:-1]) < 100
        assert 0 < float(waiting[:-1]) < 100
        assert shapes == "1" or "static" not in title
    assert counters["stats"]["unique_graphs"] > graphs
