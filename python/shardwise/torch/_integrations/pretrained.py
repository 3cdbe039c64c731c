"""A transformers model with no weights, and a batch for it, from a configuration alone."""

import copy
import inspect
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import shardwise as sw

MAX_CONFIG_BYTES = 16 << 20
IMAGE_SIDE = 224  # where the configuration has none

MOST_LEADING_LAYERS = 4
GOOD_ENOUGH = 0.1  # the error in a count of weights that is extended from shallow models


def read_config(name: str) -> Any:
    """The configuration in a folder, a config.json or a hub repository. It runs no remote code."""
    path = Path(name).expanduser()
    if not path.exists():
        return _from_hub(name)
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than {MAX_CONFIG_BYTES >> 20} MiB")
        settings = json.loads(text)  # in any Unicode encoding, where transformers needs UTF-8
        if not isinstance(settings, dict) or "model_type" not in settings:
            raise ValueError('it has no "model_type"')
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(settings))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each configuration class has checks and errors of its own
        raise sw.FormatError(
            f"{str(path)!r} is no model configuration: {summary_of(error)}. Give the config.json "
            "of a model that this version of transformers has."
        ) from None


def _from_hub(name: str) -> Any:
    try:
        if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise ValueError("it is not the name of a model")
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client passes on those of its HTTP library
        raise sw.FormatError(
            f"{name!r} is no file or folder, and the hub gave no configuration for it: "
            f"{summary_of(error)}. Check the name, or give the path of a config.json."
        ) from None


def summary_of(error: Exception) -> str:
    return " ".join(str(error).split("\n\n")[0].split()).rstrip(".") or type(error).__name__


def build(config: Any, dtype: torch.dtype) -> Any:
    """The configuration's first architecture, or else its language model, on the meta device."""
    named = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    classes = [
        c for c in named if inspect.isclass(c) and issubclass(c, transformers.PreTrainedModel)
    ]
    if config.architectures and not classes:
        raise sw.FormatError(
            f"this version of transformers has no {config.architectures[0]}. Correct "
            '"architectures" in the configuration, or upgrade transformers.'
        )
    config = copy.deepcopy(config)  # building writes to it
    with torch.device("meta"):
        if classes:
            return classes[0]._from_config(config, dtype=dtype)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, dtype=dtype, trust_remote_code=False)


def shallow_configs(config: Any) -> tuple[int, list[Any]]:
    """Two configurations that differ by a layer, and one more than the layers that the first lacks.

    They have one and two layers, unless the first few are unlike the rest, as DeepSeek's dense ones
    are. A model that cannot be cut so counts as one layer, and only its own configuration is given.
    """

    def cut(depth: int) -> tuple[Any, int]:
        shallow = copy.deepcopy(config)
        shallow.get_text_config().num_hidden_layers = depth
        return shallow, build(shallow, torch.float32).num_parameters()

    guesses = []
    try:
        layers = config.get_text_config().num_hidden_layers
        total, (first, fewer) = cut(layers)[1], cut(1)
        for depth in range(1, MOST_LEADING_LAYERS + 1):
            second, more = cut(depth + 1)
            error = abs((fewer + (more - fewer) * (layers - depth)) / total - 1)
            if fewer < more:
                guesses.append((error, layers - depth + 1, [first, second]))
            if error < GOOD_ENOUGH:
                break
            first, fewer = second, more
    except Exception:  # each model has its own settings that depend on the depth
        return 1, [config]
    return min(guesses, key=lambda guess: guess[0])[1:] if guesses else (1, [config])


def stored_dtype(config: Any) -> torch.dtype:
    """The dtype of the published weights. A model of several parts may give it only for those."""
    parts = [
        config,
        config.get_text_config(),
        *(getattr(config, n, None) for n in config.sub_configs),
    ]
    names = (str(getattr(part, "dtype", None)).removeprefix("torch.") for part in parts)
    known = "float16", "bfloat16", "float32", "float64"
    dtype: torch.dtype = getattr(torch, next((name for name in names if name in known), "float32"))
    return dtype


def longest_sequence(config: Any) -> int | None:
    """The length that a table of positions allows. Rotary and relative ones have no bound."""
    text = config.get_text_config()
    length = getattr(text, "max_position_embeddings", getattr(text, "max_target_positions", None))
    if not isinstance(length, int) or length < 1 or getattr(text, "rope_parameters", None):
        return None
    return length


def example_batch(model: Any, rows: int, length: int, trains: bool) -> dict[str, Any]:
    """Forward's keyword arguments: integers are real tensors on the CPU, and floats are meta."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    words = getattr(config.get_text_config(), "vocab_size", 1)
    tokens = torch.randint(words, (rows, length), generator=torch.Generator().manual_seed(0))
    main = model.main_input_name
    if main == "input_ids":
        batch = {main: tokens, "attention_mask": torch.ones_like(tokens)}
    else:
        shape = (rows, *_input_shape(config, main, length))
        batch = {main: torch.empty(shape, dtype=model.dtype, device="meta")}
    if config.is_encoder_decoder:
        batch["decoder_input_ids"] = tokens

    kind = type(model).__name__
    if trains and re.search("(LM|LMHeadModel|Generation|TokenClassification)$", kind):
        batch["labels"] = tokens
    elif trains and re.search("(Sequence|Image|Audio)Classification$", kind):
        batch["labels"] = torch.zeros(rows, dtype=torch.int64)
    options = {"use_cache": False} if trains else {"logits_to_keep": 1}
    return {name: value for name, value in (batch | options).items() if name in accepted}


def _input_shape(config: Any, name: str, length: int) -> tuple[int, ...]:
    if name == "pixel_values":
        vision = getattr(config, "vision_config", getattr(config, "encoder", config))
        size = getattr(vision, "image_size", IMAGE_SIDE)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        return (getattr(vision, "num_channels", 3), *sides)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return (config.num_mel_bins, 2 * config.max_source_positions)
    if name == "input_values" and hasattr(config, "inputs_to_logits_ratio"):
        return (length * config.inputs_to_logits_ratio,)
    raise sw.FormatError(
        f"the model takes {name}, and there is no rule to make one up. Plan it from Python, "
        "with shardwise.torch.placeholder."
    )
