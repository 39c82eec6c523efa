import pytest
from matplotlib.figure import Figure


@pytest.fixture(autouse=True)
def _blank_plots(request, monkeypatch):
    """Drawing takes longer than a small run, so only the tests that ask for `drawn_plots` do it."""
    if "drawn_plots" not in request.fixturenames:
        save = Figure.savefig
        monkeypatch.setattr(Figure, "savefig", lambda _, *args, **options: save(Figure((0.1, 0.1)), *args, **options))


@pytest.fixture
def drawn_plots():
    pass
