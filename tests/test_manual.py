"""Every example script, and every Python block of the README and the docs, runs as it stands."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PRINTS = {
    "classification": r"\['sport', 'weather', 'food'\]",
    "custom_policy": r"rank 1, step 0: \d+ rows in \w\w,",
    "finetune_huggingface": r"loss 0\.\d+ after \d+ steps",
    "packed_lstm": r"loss 0\.0\d",
    "plain_pytorch": "500 of 500",
    "streaming_ddp": r"the ranks saw \[500, 500\] rows",
    "translation": r"BLEU (100|[6-9]\d)\.",
}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.stem)
def test_example(script, capfd):
    if "ddp" in script.stem:
        subprocess.run([sys.executable, script], check=True, timeout=300)
    else:
        with pl.utilities.seed.isolate_rng():
            pl.seed_everything(0)
            runpy.run_path(str(script), run_name="__main__")
    assert re.search(PRINTS[script.stem], capfd.readouterr().out)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks(page):
    """Blocks share a namespace, and check themselves with `assert`."""
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(python_blocks(page), 1):
        exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
