from tests.corpus.serving import server  # noqa: F401
