import pytorch_lightning as pl
from torch._dynamo.utils import counters

from benchmarks import gpu


def test_it_runs_at_toy_size(capsys):
    graphs = counters["stats"]["unique_graphs"]
    with pl.utilities.seed.isolate_rng():
        gpu.main(["--toy"])
    lines = capsys.readouterr().out.splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("| ") and "Speed-up" not in line]
    assert len(rows) == 22
    assert sum(title.startswith("`Packed`") for title, *_ in rows) == 3
    for title, speed, _, padding, waiting, _, shapes in rows:
        assert float(speed.replace(",", "")) > 0
        assert 0 <= float(padding[:-1]) < 100
        assert 0 < float(waiting[:-1]) < 100
        assert shapes == "1" or "static" not in title
    assert counters["stats"]["unique_graphs"] > graphs
