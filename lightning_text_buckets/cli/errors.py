"""A user's error ends a command with a short message, and a bug with its traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

FULL_ERROR = "HYDRA_FULL_ERROR"

_USER_ERRORS = (ValueError, OSError, ImportError, HydraException, OmegaConfBaseException, YAMLError)
_USER_ERROR_NAMES = ("MisconfigurationException", "OtherRankFailed")  # by name, so that --help imports no torch


@contextmanager
def short_errors(command: str) -> Iterator[None]:
    """Exit with a message for an error that is the user's to mend, unless ``HYDRA_FULL_ERROR=1``."""
    wants_traceback = os.environ.get(FULL_ERROR) == "1"
    try:
        yield
    except Exception as error:
        if wants_traceback or (message := _explain(error)) is None:
            raise
        where = f" (rank {launched_rank()})" if launched_rank() else ""
        sys.exit(f"{command}{where}: error: {message}\nSet {FULL_ERROR}=1 to see where it was raised.")


def launched_rank() -> int:
    """This process's rank as its launcher gave it, or some positive number on any rank but the first."""
    return max(int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def _explain(error: BaseException) -> str | None:
    cause, text = error.__cause__, str(error).strip()
    if isinstance(error, InstantiationException) and cause is not None:
        key = text.rpartition("full_key: ")[2] if "full_key: " in text else "the config"
        return f"in {key}: {str(cause).strip()}"
    if isinstance(error, HydraException):
        text = text.partition("\nConfig search path:")[0].strip()
        return text or str(cause)
    if isinstance(error, _USER_ERRORS) or type(error).__name__ in _USER_ERROR_NAMES:
        return text
    # These have no class of their own.
    if text.startswith("Error(s) in loading state_dict"):
        return f"the checkpoint's weights are those of another model: {text.splitlines()[1].strip():.300}"
    if type(error).__name__ == "ProcessRaisedException":  # under ddp_spawn, it holds a rank's traceback
        kind, _, message = text.splitlines()[-1].partition(": ")
        return message if kind.endswith(("ValueError", "CorpusError", "OSError", "FileNotFoundError")) else None
    return None
