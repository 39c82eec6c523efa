"""Takes from an untrusted checkpoint's settings all that would run code, read the environment or write elsewhere.

It happens before Hydra sees the settings, so nothing of the kind is ever resolved or imported. A refused value gives
way to a mark, which stops the command only if it is still there, and needed, after the user's overrides.
"""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

import lightning_text_buckets
from lightning_text_buckets.cli.config.interpolations import OPENING, Keys, escaped
from lightning_text_buckets.cli.config.overrides import leaves
from lightning_text_buckets.cli.config.redaction import redact_text
from lightning_text_buckets.common.checkpoint_files import runs_code
from lightning_text_buckets.common.pretrained_options import is_harmless_option

CONFIG_PACKAGE = "lightning_text_buckets.conf"
REFUSED = "<not trusted> "

_RUN_FOLDER = "${hydra:runtime.output_dir}"
_HARMLESS_INTERPOLATION = re.compile(
    r"\$\{(?:[\w.\[\]-]+|oc\.select:[\w.]+(?:, ?[\w.:/-]*)?|hydra:runtime\.(?:output_dir|cwd)|now:[\w%.-]+)\}"
)
_FILE_NAME = r"(?!\.)(?:[\w=. -]|\{\w[\w/]*(?::[\d.]*[def])?\})*"  # with ModelCheckpoint's fields, such as {epoch:02d}
_IN_RUN_FOLDER = re.escape(_RUN_FOLDER) + r"(?:/\w[\w.-]*)*"
# For each option that says where to write: the values that stay in the run folder, and what replaces any other.
_PLACES: dict[str, tuple[str, str | None]] = {
    "cache_dir": ("(?!)", None),
    "default_root_dir": (re.escape(_RUN_FOLDER), _RUN_FOLDER),
    "save_dir": (_IN_RUN_FOLDER, _RUN_FOLDER),
    "dirpath": (_IN_RUN_FOLDER, _RUN_FOLDER),
    "filename": (_FILE_NAME, None),
}
_CHECKPOINT_PLACES = _PLACES | {"dirpath": (_IN_RUN_FOLDER, f"{_RUN_FOLDER}/best")}
_LOGGER_PLACES = _PLACES | dict.fromkeys(["name", "version", "sub_dir"], (_FILE_NAME, ""))
_WRITERS = ("OrderedPredictions", "Predictor")  # public classes that can write where they are told
_LIKE_A_PLACE = re.compile(r"(?:.*_)?(?:dir|dirpath|directory|folder|path|file|filename|output|root|uri)")

_OPTIMIZER = re.compile(r"torch\.optim\.(?:[A-Z]\w+|lr_scheduler\.\w+(?:LR|WarmRestarts|OnPlateau))")
_LIGHTNING_CLASS = re.compile(
    r"(?:pytorch_lightning|lightning(?:\.pytorch)?)"
    r"(?:\.(?:trainer|callbacks|loggers|strategies)(?:\.[a-z_]+)?)?\.(\w+)"
)
# Lightning's classes that need no trust, each with the options that need none.
_LIGHTNING_OPTIONS = {
    "Trainer": """accelerator strategy devices num_nodes precision fast_dev_run max_epochs min_epochs max_steps
        min_steps max_time limit_train_batches limit_val_batches limit_test_batches limit_predict_batches
        overfit_batches val_check_interval check_val_every_n_epoch num_sanity_val_steps log_every_n_steps
        enable_checkpointing enable_progress_bar enable_model_summary accumulate_grad_batches gradient_clip_val
        gradient_clip_algorithm deterministic benchmark inference_mode use_distributed_sampler detect_anomaly
        barebones sync_batchnorm reload_dataloaders_every_n_epochs enable_autolog_hparams default_root_dir""",
    "ModelCheckpoint": """dirpath filename monitor mode verbose save_last save_top_k
        save_on_exception save_weights_only auto_insert_metric_name every_n_train_steps every_n_epochs
        save_on_train_epoch_end enable_version_counter""",
    "EarlyStopping": """monitor mode min_delta patience verbose strict check_finite
        stopping_threshold divergence_threshold check_on_train_epoch_end log_rank_zero_only""",
    "LearningRateMonitor": "logging_interval log_momentum log_weight_decay",
    **dict.fromkeys(["ModelSummary", "RichModelSummary"], "max_depth"),
    **dict.fromkeys(["TQDMProgressBar", "RichProgressBar"], "refresh_rate leave"),
    "CSVLogger": "save_dir name version prefix flush_logs_every_n_steps",
    "TensorBoardLogger": "save_dir name version sub_dir prefix log_graph default_hp_metric",
    "DDPStrategy": "start_method find_unused_parameters gradient_as_bucket_view static_graph",
    "FSDPStrategy": "sharding_strategy state_dict_type cpu_offload use_orig_params",
    "ModelParallelStrategy": "data_parallel_size tensor_parallel_size save_distributed_checkpoint",
}
_OF_ANY_TARGET = ("_partial_", "_convert_", "_recursive_", "enabled")


def vetted(settings: dict[str, Any]) -> tuple[dict[str, Any], list[Keys]]:
    """The settings as a command may use them, and the keys of the places to write that were set back."""
    moved: list[Keys] = []

    def vet(value: Any, keys: Keys) -> Any:
        if keys == ("trainer",) and not isinstance(value, dict):
            return _refused(value)
        if isinstance(value, list):
            return [vet(item, (*keys, place)) for place, item in enumerate(value)]
        if not isinstance(value, dict):
            return value if _is_harmless(value) else _refused(value)
        if keys[-1] == "pretrained_options":  # each is marked by itself, so that the user can type that one again
            return {
                name: vet(item, (*keys, name)) if is_harmless_option(name, item) else _refused(item)
                for name, item in value.items()
            }
        # The command's config gives the trainer a target, and the user may type one for whatever else is built.
        is_built = keys in (("data",), ("model",)) or keys[:-1] in (("callbacks",), ("logger",))
        target = (
            "pytorch_lightning.Trainer" if keys == ("trainer",) else value.get("_target_", "" if is_built else None)
        )
        if not isinstance(target, str):
            return {name: vet(item, (*keys, name)) for name, item in value.items()} | _code_in(value)
        options, places = {}, _places_of(target)
        for name, item in value.items():
            if name in places and isinstance(item, str | list | dict):
                inside, own = places[name]
                options[name] = item if isinstance(item, str) and re.fullmatch(inside, item) else own
                moved.extend([(*keys, name)] * (options[name] != item))
            else:
                options[name] = vet(item, (*keys, name)) if _may_set(target, str(name), item) else _refused(item)
        return options | _code_in(value)

    return {name: vet(value, (name,)) for name, value in settings.items()}, moved


def is_ours(target: str) -> bool:
    """Whether our own configs name it, or it is a public class in a module of ours.

    The package's name in front is not enough: ``cli.launch.os.system`` leads out of it, and a private function
    may call whatever it is given.
    """
    shipped = {text for _, text in shipped_texts() if text.startswith(f"{lightning_text_buckets.__name__}.")}
    module, _, name = target.removesuffix(".from_data").rpartition(".")
    is_public = name in dir(lightning_text_buckets) or any(each.endswith(f".{name}.from_data") for each in shipped)
    return target in shipped or (is_public and name not in _WRITERS and module in _own_modules())


@cache
def shipped_texts() -> set[tuple[str, str]]:
    """Each string in our own configs, with the last part of its key."""
    configs = [yaml.safe_load(file.read_bytes()) for file in Path(str(files(CONFIG_PACKAGE))).rglob("*.yaml")]
    settings = [{key: value for key, value in config.items() if key != "hydra"} for config in configs]
    return {(key.rpartition(".")[2], value) for key, value in leaves(settings) if isinstance(value, str)}


def _lightning_name(target: str) -> str:
    """The class's own name, under either of Lightning's namespaces. Empty for any other target."""
    return found[1] if (found := _LIGHTNING_CLASS.fullmatch(target)) else ""


def _places_of(target: str) -> dict[str, tuple[str, str | None]]:
    if _lightning_name(target).endswith("Logger"):
        return _LOGGER_PLACES
    return _CHECKPOINT_PLACES if target.endswith(".ModelCheckpoint") else _PLACES


def _may_set(target: str, option: str, value: Any) -> bool:
    if option == "_target_":
        name = str(value)
        return _lightning_name(name) in _LIGHTNING_OPTIONS or bool(_OPTIMIZER.fullmatch(name)) or is_ours(name)
    if value is None or option in _OF_ANY_TARGET:
        return True
    if allowed := _LIGHTNING_OPTIONS.get(_lightning_name(target)):
        return option in allowed.split() or (option == "profiler" and value in ("simple", "advanced"))
    # A class that the user vouches for is unknown here, so its options can be told only by their names.
    return is_ours(target) or not (isinstance(value, str) and _LIKE_A_PLACE.fullmatch(option))


def _code_in(options: dict[Any, Any]) -> dict[Any, str]:
    """Marks for the options by which transformers, torch or Hydra would run code, at any depth."""
    unmarked = {name: each for name, each in options.items() if name != "pretrained_options" or type(each) is not dict}
    return {name: _refused(value) for name, value in unmarked.items() if runs_code(name, value)}


def _is_harmless(value: Any) -> bool:
    """Whether a value calls no resolver but those that read the config, the run's folder and the clock."""
    if not isinstance(value, str):
        return value is None or isinstance(value, int | float)
    starts = (found.end() - 2 for found in OPENING.finditer(value) if len(found[1]) % 2 == 0)
    return all(_HARMLESS_INTERPOLATION.match(value, start) for start in starts)


def _refused(value: Any) -> str:
    shown = ascii(value)[1:-1] if isinstance(value, str) else ascii(value)  # no control codes for a terminal
    return str(escaped(REFUSED + redact_text(shown).removeprefix(REFUSED)))


@cache
def _own_modules() -> set[str]:
    package = Path(lightning_text_buckets.__file__).parent
    paths = (file.relative_to(package.parent).with_suffix("") for file in package.rglob("*.py"))
    return {".".join(path.parts).removesuffix(".__init__") for path in paths}
