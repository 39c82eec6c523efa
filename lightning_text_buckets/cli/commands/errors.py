"""A mistake in the settings or the data ends a command with a short message, and a bug with its traceback."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.errors import HydraException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from lightning_text_buckets.cli.cluster.launchers import launched_rank
from lightning_text_buckets.cli.config.redaction import redact_text
from lightning_text_buckets.corpus.sources.urls import withhold

FULL_ERROR = "HYDRA_FULL_ERROR"

_USER_ERRORS = (ValueError, OSError, ImportError, HydraException, OmegaConfBaseException, YAMLError)
# By name, so that --help imports no torch.
_USER_ERROR_NAMES = ("MisconfigurationException", "OtherRankFailed")
_STDLIB = sysconfig.get_path("stdlib")


@contextmanager
def short_errors(command: str, model_target: str = "") -> Iterator[None]:
    """Exit with a message for an error in the settings or the data, unless ``HYDRA_FULL_ERROR=1``.

    The package of ``model_target`` counts as the user's code even where it is installed like a library.
    """
    wants_traceback = os.environ.get(FULL_ERROR) == "1"
    try:
        yield
    except Exception as error:
        if wants_traceback or (message := _explain(error)) is None or _raised_by_user(error, model_target):
            raise
        where = f" (rank {launched_rank()})" if launched_rank() else ""
        message = redact_text(withhold(message))
        sys.exit(f"{command}{where}: error: {message}\nSet {FULL_ERROR}=1 to see where it was raised.")


def _explain(error: BaseException) -> str | None:
    text = str(error).strip()
    if isinstance(error, MissingMandatoryValue) and error.full_key:
        return f"{error.full_key} has no default, so add {error.full_key}=... to the command"
    if isinstance(error, HydraException):
        return text.partition("\nConfig search path:")[0].strip() or str(error.__cause__)
    if isinstance(error, _USER_ERRORS) or type(error).__name__ in _USER_ERROR_NAMES:
        return text
    if text.startswith("Error(s) in loading state_dict"):  # which has no class of its own
        return f"the checkpoint's weights are those of another model: {text.splitlines()[1].strip():.300}"
    return None


def _raised_by_user(error: BaseException, model_target: str) -> bool:
    """Whether, libraries aside, the user's code ran last before the error, or before its cause."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package, file = frame.f_globals.get("__name__", "?").partition(".")[0], Path(frame.f_code.co_filename)
        if file.is_relative_to(Path(__file__).parents[2]):
            break
        is_library = {"site-packages", "dist-packages"} & set(file.parts) or file.is_relative_to(_STDLIB)
        if package == model_target.partition(".")[0] or (file.is_absolute() and not is_library):
            return True
    return error.__cause__ is not None and _raised_by_user(error.__cause__, model_target)
