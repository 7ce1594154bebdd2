"""The settings of a model's config that change its outputs without changing any tensor's shape."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from checkpoint_engine.base import wire

# Older configs keep the entries of `rope_parameters` at the top level, or in `rope_scaling`.
_ROTARY = ("rope_parameters", "rope_scaling")
_DECISIVE = re.compile(
    r"rope_(theta|type|local_base_freq)|\w*rotary_(factor|pct|dim|emb_base)|\w*norm_eps(ilon)?|\w*_softcapping"
    r"|hidden_act(ivation)?|activation_function|sliding_window|layer_types|\w+_multiplier|logits?_scal(e|ing)"
    r"|query_pre_attn_scalar|num_attention_heads|num_experts_per_tok|norm_topk_prob|n_group|topk_group"
    r"|routed_scaling_factor|scoring_func|swiglu_limit|attention_chunk_size|clip_qkv|num_hidden_layers"
)
_SYNONYMS = {  # Engines put some of these into their own configs as they start.
    **{"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn", "deepseek_llama_scaling": "yarn"},
    **{"swish": "silu", "geglu": "gelu", "gelu_new": "gelu_pytorch_tanh"},
}


class ModelConfig(wire.Message):
    settings: dict[str, str] = {}  # noqa: RUF012
    ties_head: bool = False  # The output head is the embedding, so the checkpoint may have no tensor for it.

    @classmethod
    def of(cls, config: object, ties_head: bool = False) -> "ModelConfig":
        """From one of transformers' configs, or from the contents of a `config.json`."""
        return cls(settings=dict(sorted(_settings(_entries(config), ""))), ties_head=ties_head)

    @classmethod
    def beside(cls, path: Path, whole: bool) -> "ModelConfig":
        """Read the `config.json` of a folder, or of a file's folder.

        `tie_word_embeddings` counts only if the `whole` folder is sent, since otherwise the head may just have been
        left out.
        """
        with suppress(OSError, ValueError):
            entries = _entries(json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes()))
            tie = entries.get("tie_word_embeddings", _entries(entries.get("text_config")).get("tie_word_embeddings"))
            return cls.of(entries, whole and path.is_dir() and tie is True)
        return cls()

    def differences(self, engines: object) -> tuple[str, ...]:
        """A phrase for each setting to which an engine's config gives another value."""
        theirs = ModelConfig.of(engines).settings if self.settings else {}
        differing = (key for key, value in self.settings.items() if theirs.get(key, value) != value)
        return tuple(f"{key} ({self.settings[key][:60]}, but {theirs[key][:60]} in the engine)" for key in differing)


def _entries(config: object) -> Mapping[str, Any]:
    return config if isinstance(config, Mapping) else getattr(config, "__dict__", {})


def _settings(entries: Mapping[str, Any], prefix: str, is_rotary: bool = False) -> Iterator[tuple[str, str]]:
    """Each setting under one name and in one spelling, whichever release of transformers wrote it."""
    if "rope_theta" in entries and not any(entries.get(key) for key in (*_ROTARY, "type", "rope_type")):
        yield f"{prefix}rope_type", "default"
    for key, value in entries.items():
        if not isinstance(key, str) or _says_nothing(key, entries, prefix):
            continue
        if key in _ROTARY or (is_rotary and isinstance(value, Mapping)):
            yield from _settings(_entries(value), prefix if key in _ROTARY else f"{prefix}{key}.", True)
        elif key.endswith("_config") and key != "quantization_config":
            yield from _settings(_entries(value), prefix if key == "text_config" else f"{prefix}{key}.")
        elif (is_rotary or _DECISIVE.fullmatch(key)) and value is not None:
            yield prefix + ("rope_type" if key == "type" else key), _spelt(value)


def _says_nothing(key: str, entries: Mapping[str, Any], prefix: str) -> bool:
    """Whether a setting is switched off, or engines change it without changing their answers."""
    return (
        (key == "sliding_window" and entries.get("use_sliding_window") is False)
        or (key == "num_hidden_layers" and bool(prefix))  # A vision tower's last layers may be unused.
        or (key == "topk_group" and entries.get("model_type") == "deepseek_v4")
    )


def _spelt(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return f"{value:.7g}" if type(value) in (int, float) else _SYNONYMS.get(str(value), str(value))
