import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests start several processes each; one thread apiece keeps them from fighting over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL reports each trainer that is made
# They import from `tests` too, whatever their working folder.
_folders = Path(__file__).parent / "startup", Path(__file__).parents[1], os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, _folders)))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

SHARED = Path(__file__).parents[2] / "shared"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from the million objects that the imports leave, which it would walk in most tests."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def _shared_folder(name):
    if not (SHARED / name).is_dir():
        pytest.skip(f"the public data in ../shared/{name} is absent")
    return SHARED / name


@pytest.fixture(scope="session")
def corpora():
    return _shared_folder("corpora")


@pytest.fixture(scope="session")
def corpus_lengths():
    return _shared_folder("lengths")


@pytest.fixture(autouse=True)
def _private_cache_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LTB_CACHE_DIR", str(tmp_path / "ltb-cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A Hydra app sets up logging for the whole process, with handlers whose streams close as its test ends."""
    level, handlers = logging.root.level, set(logging.root.handlers)
    yield
    logging.root.setLevel(level)
    for handler in set(logging.root.handlers) - handlers:
        logging.root.removeHandler(handler)
