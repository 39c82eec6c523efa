"""A mistake in the settings or the data ends a command with a short message, and a bug with its traceback."""

import builtins
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.errors import HydraException, InstantiationException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from lightning_text_buckets.cli.cluster import launched_rank
from lightning_text_buckets.cli.redaction import redact_text

FULL_ERROR = "HYDRA_FULL_ERROR"

_USER_ERRORS = (ValueError, OSError, ImportError, HydraException, OmegaConfBaseException, YAMLError)
# By name, so that --help imports no torch.
_USER_ERROR_NAMES = ("CorpusError", "MisconfigurationException", "OtherRankFailed")
_TRACEBACK = "Traceback (most recent call last):\n"


@contextmanager
def short_errors(command: str, model_target: str = "") -> Iterator[None]:
    """Exit with a message for an error in the settings or the data, unless ``HYDRA_FULL_ERROR=1``.

    The package of ``model_target`` counts as the user's code even where it is installed like a library.
    """
    wants_traceback = os.environ.get(FULL_ERROR) == "1"
    try:
        yield
    except Exception as error:
        if wants_traceback or (message := _explain(error)) is None:
            raise
        if _raised_by_user(error, model_target.partition(".")[0]):
            if isinstance(error, InstantiationException) and error.__cause__:
                raise error.__cause__ from None  # Hydra shows no traceback for an error of its own
            raise
        where = f" (rank {launched_rank()})" if launched_rank() else ""
        sys.exit(f"{command}{where}: error: {redact_text(message)}\nSet {FULL_ERROR}=1 to see where it was raised.")


def _explain(error: BaseException) -> str | None:
    kind, cause, text = type(error), error.__cause__, str(error).strip()
    if isinstance(error, InstantiationException) and cause is not None:
        key = text.rpartition("full_key: ")[2] if "full_key: " in text else "the config"
        return f"in {key}: {str(cause).strip()}"
    if isinstance(error, HydraException):
        text = text.partition("\nConfig search path:")[0].strip()
        return text or str(cause)
    name = kind.__name__
    if name == "ProcessRaisedException":  # under ddp_spawn, it holds a rank's traceback
        if not (found := re.search(r"(?ms)^([\w.]+): (.*)", text.rpartition(_TRACEBACK)[2])):
            return None
        name, text = found[1].rpartition(".")[2], found[2]
        kind = getattr(builtins, name, Exception)
    if issubclass(kind, _USER_ERRORS) or name in _USER_ERROR_NAMES:
        return text
    if text.startswith("Error(s) in loading state_dict"):  # which has no class of its own
        return f"the checkpoint's weights are those of another model: {text.splitlines()[1].strip():.300}"
    return None


def _raised_by_user(error: BaseException, model_package: str) -> bool:
    """Whether, libraries aside, the user's code ran last before the error, or before one that led to it.

    It reads the traceback as text, since a spawned rank sends nothing else.
    """
    for part in "".join(traceback.format_exception(error)).split(_TRACEBACK):
        for file in map(Path, reversed(re.findall(r'(?m)^  File "(.+)", line \d+, in ', part))):
            if file.is_relative_to(Path(__file__).parents[1]):
                break
            if _is_users(file, model_package):
                return True
    return False


def _is_users(file: Path, model_package: str) -> bool:
    if installed := re.search(r".*/(?:site|dist)-packages/([^/.]+)", file.as_posix()):
        return installed[1] == model_package
    return file.is_absolute() and not file.is_relative_to(sysconfig.get_path("stdlib"))
