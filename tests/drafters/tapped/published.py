"""Tiny random drafters of each published kind and layout, and their targets."""

import json
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import load_file

from tests.tiny import (
    FAMILIES,
    VOCAB_SIZE,
    llama_shapes,
    make_family,
    random_values,
    save_tensors,
    write_json,
)
from tests.tiny_shapes import one_tensor_for_each_expert, shapes_in_transformers

SIZE, DEPTH, DRAFT_VOCAB, RANK, BLOCK, MASK = 64, 8, 100, 16, 5, 257
PROMPT = list(b"Fourscore and seven years ago")
LAYERS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA, QWEN3 = LAYERS | {"model_type": "llama"}, LAYERS | {"model_type": "qwen3"}
TWO = QWEN3 | {"num_hidden_layers": 2}
SLIDING = {
    "layer_types": ["sliding_attention", "full_attention"],
    "use_sliding_window": True,
    "sliding_window": 9,
}
GEMMA = LAYERS | FAMILIES["gemma4_unified_text"] | {"model_type": "gemma4_text"}
GEMMA |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


@dataclass(frozen=True)
class Case:
    kind: str
    config: dict = field(default_factory=dict)
    target: str = "qwen3"
    own: tuple = ()  # the tables that it stores
    taps: int = 3  # how many


def speculators(kind, layers, **config):
    verifier = {"name_or_path": "example/its-target", "architectures": []}
    return {
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "verifier": verifier},
        "transformer_layer_config": layers,
        "draft_vocab_size": VOCAB_SIZE,
        **config,
    }


def z_lab(layers, **config):
    own = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 5]} | config
    return layers | {
        "architectures": ["DFlashDraftModel"],
        "block_size": BLOCK,
        "num_target_layers": DEPTH,
        "dflash_config": {key: value for key, value in own.items() if value is not None},
    }


def deepspec(architecture, layers, **config):
    own = {"target_layer_ids": [0, 1, 3, 4, 6], "num_target_layers": DEPTH}
    return layers | own | {"architectures": [architecture]} | config


def assistant(model_type, text, **config):
    text = text | {"hidden_size": 32, "num_hidden_layers": 3, "num_kv_shared_layers": 3}
    text["layer_types"] = ["sliding_attention"] * 2 + ["full_attention"]
    return {"model_type": model_type, "backbone_hidden_size": SIZE, "text_config": text, **config}


_TRIMMED = {"draft_vocab_size": DRAFT_VOCAB}
_BLOCK = {"block_size": BLOCK, "mask_token_id": MASK}
_HEADS = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
_AUX, _BOTH = "eagle_aux_hidden_state_layer_ids", ("embed_tokens", "lm_head")
CASES = {
    "eagle3 original": Case(
        "eagle3", LLAMA | _TRIMMED | {"architectures": ["LlamaForCausalLM"]}, own=("lm_head",)
    ),
    "eagle3 SpecForge": Case(
        "eagle3",
        LLAMA
        | _TRIMMED
        | {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": {_AUX: [0, 2, 6]}},
        own=("lm_head",),
    ),
    "eagle3 DeepSpec": Case("eagle3", deepspec("Qwen3Eagle3Model", QWEN3), own=_BOTH, taps=5),
    "eagle3 speculators": Case(
        "eagle3",
        speculators("eagle3", LLAMA, norm_before_residual=True, **_TRIMMED, **{_AUX: [1, 3, 7]}),
        own=_BOTH,
    ),
    "eagle3 speculators with two layers": Case(
        "eagle3", speculators("eagle3", TWO, norm_before_fc=True, norm_output=True), own=_BOTH
    ),
    "eagle3 speculators with a norm for each tap": Case(
        "eagle3", speculators("eagle3", LLAMA, fc_norm=True), own=_BOTH
    ),
    # speculators counts a window from the round's first row, so only a long one gives the same.
    "eagle3 speculators with a window": Case(
        "eagle3",
        speculators(
            "eagle3", LLAMA | {"layer_types": ["sliding_attention"], "sliding_window": 200}
        ),
        own=_BOTH,
    ),
    "dflash z-lab": Case("dflash", z_lab(TWO)),
    "dflash z-lab with default taps": Case("dflash", z_lab(TWO, target_layer_ids=None), taps=2),
    "dflash z-lab for Gemma": Case(
        "dflash",
        z_lab(
            TWO | SLIDING,
            input_embedding_scale=8.0,
            output_multiplier=1.5,
            final_logit_softcapping=4.0,
        ),
        "gemma4_text",
    ),
    "dflash z-lab with a window that looks ahead": Case(
        "dflash", z_lab(TWO | SLIDING) | {"is_causal": False}
    ),
    "dflash with interleaved RoPE": Case("dflash", z_lab(TWO) | {"rope_is_neox_style": False}),
    "dflash DeepSpec": Case(
        "dflash", deepspec("Qwen3DSparkModel", TWO, markov_rank=0, **_BLOCK), own=_BOTH, taps=5
    ),
    "dflash speculators": Case(
        "dflash",
        speculators(
            "dflash",
            TWO | SLIDING | {"sliding_window": 200},
            aux_hidden_state_layer_ids=[1, 4, 7],
            **_TRIMMED,
            **_BLOCK,
        ),
        own=("lm_head",),
    ),
    "dspark DeepSpec": Case(
        "dspark", deepspec("Qwen3DSparkModel", TWO, **_HEADS, **_BLOCK), own=_BOTH, taps=5
    ),
    "dspark SpecForge": Case(
        "dspark",
        z_lab(TWO, projector_type="dspark", markov_rank=RANK, confidence_head_alpha=1.0)
        | {"architectures": ["DSparkDraftModel"]},
    ),
    "dspark DeepSpec for Gemma": Case(
        "dspark",
        deepspec(
            "Gemma4DSparkModel",
            GEMMA | {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
            **_HEADS,
            **_BLOCK,
        ),
        "gemma4_unified_text",
        _BOTH,
        5,
    ),
    "dspark speculators": Case(
        "dspark",
        speculators(
            "dspark",
            TWO,
            aux_hidden_state_layer_ids=[2, 3, 6],
            sample_from_anchor=False,
            **_HEADS | _TRIMMED | _BLOCK,
        ),
        own=("lm_head",),
    ),
    "mtp": Case("mtp", target="qwen3_5_text"),
    "mtp with experts": Case("mtp", target="qwen3_5_moe_text"),
    "assistant": Case(
        "assistant",
        assistant(
            "gemma4_assistant",
            GEMMA | {"attention_k_eq_v": False},
            use_ordered_embeddings=True,
            num_centroids=37,
            centroid_intermediate_top_k=9,
        ),
        "gemma4_text",
    ),
    "assistant for the unified model": Case(
        "assistant",
        assistant("gemma4_unified_assistant", GEMMA | {"model_type": "gemma4_unified_text"}),
        "gemma4_unified_text",
    ),
}
ONE_OF_EACH = ["eagle3 original", "dflash z-lab", "dspark DeepSpec", "mtp", "assistant"]


def make_target(folder, family, **config):
    if not family.startswith("qwen3_5"):
        config = {"num_hidden_layers": DEPTH} | config
    if family.startswith("gemma4"):
        config["layer_types"] = ["sliding_attention", "full_attention"] * (DEPTH // 2)
    folder = make_family(folder, family, **config)
    if family.startswith("qwen3_5"):
        tensors = load_file(folder / "model.safetensors") | mtp_tensors(read_config(folder))
        save_tensors(folder / "model.safetensors", tensors)
    return folder


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def make_drafter(folder, case):
    """Returns the value for --draft."""
    if case.kind == "mtp":
        return "mtp"
    return write_drafter(folder, case.config, drafter_tensors(case))


def write_drafter(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save_tensors(folder / "model.safetensors", tensors)
    return folder


def drafter_tensors(case):
    shapes, token_maps = drafter_shapes(case)
    return _random(shapes) | token_maps


def drafter_shapes(case):
    """Those of the weights, and apart from them the tensors that name tokens."""
    config = case.config | case.config.get("dflash_config", {})
    if case.kind == "assistant":
        return _assistant_shapes(config)
    layers = config.get("transformer_layer_config", config)
    size, vocab_size = layers["hidden_size"], layers["vocab_size"]
    rows = config.get("draft_vocab_size", vocab_size)
    shapes = _layer_shapes(layers) | {"fc.weight": (size, case.taps * size)}
    shapes |= {f"{t}.weight": (rows if t == "lm_head" else vocab_size, size) for t in case.own}
    if case.kind == "eagle3":
        shapes["layers.0.hidden_norm.weight"] = (size,)
        for name in (f"layers.0.self_attn.{role}_proj.weight" for role in "qkv"):
            shapes[name] = (shapes[name][0], 2 * size)
        if config.get("norm_before_fc"):
            shapes["input_norm.weight"] = (case.taps * size,)
        if config.get("fc_norm"):
            shapes |= {f"fc_norm.{i}.weight": (size,) for i in range(case.taps)}
        if config.get("architectures", [""])[0].startswith("Llama"):
            shapes = {name.replace("layers.0", "midlayer"): s for name, s in shapes.items()}
    else:
        shapes["hidden_norm.weight"] = (size,)
    if rank := config.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = (vocab_size, rank)
        shapes["markov_head.markov_w2.weight"] = (rows, rank)
        shapes |= {
            "confidence_head.proj.weight": (1, size + rank),
            "confidence_head.proj.bias": (1,),
        }
    if rows == vocab_size:
        return shapes, {}
    ids = np.sort(np.random.default_rng(0).choice(vocab_size, rows, replace=False))
    return shapes, {"d2t": ids - np.arange(rows), "t2d": np.isin(np.arange(vocab_size), ids)}


def mtp_shapes(config):
    size = config["hidden_size"]
    one = config | {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    shapes = _layer_shapes(one) | {"fc.weight": (size, 2 * size)}
    return shapes | {f"pre_fc_norm_{part}.weight": (size,) for part in ("embedding", "hidden")}


def mtp_tensors(config):
    values = _random(mtp_shapes(config))
    return one_tensor_for_each_expert({f"mtp.{n}": v - ("norm" in n) for n, v in values.items()})


def _assistant_shapes(config):
    text, width = config["text_config"], config["backbone_hidden_size"]
    size, vocab_size = text["hidden_size"], text["vocab_size"]
    shapes = {
        f"model.{name}": shape
        for name, shape in _layer_shapes(text | {"num_kv_shared_layers": 0}).items()
        if not any(part in name for part in ("k_proj", "v_proj", "k_norm"))
    }
    shapes["model.embed_tokens.weight"] = (vocab_size, size)
    shapes |= {"pre_projection.weight": (size, 2 * width), "post_projection.weight": (width, size)}
    if not config.get("use_ordered_embeddings"):
        return shapes, {}
    shapes["masked_embedding.centroids.weight"] = (config["num_centroids"], size)
    ordering = np.random.default_rng(0).permutation(vocab_size)
    return shapes, {"masked_embedding.token_ordering": ordering}


def _layer_shapes(config):
    """The layers and the last norm."""
    is_plain = config["model_type"] in ("llama", "qwen3")
    keys = {k: v for k, v in config.items() if k != "architectures"}
    shapes = llama_shapes(config) if is_plain else shapes_in_transformers(keys)
    return {
        name.removeprefix("model."): shape
        for name, shape in shapes.items()
        if name.startswith(("model.layers.", "model.norm."))
    }


def _random(shapes):
    return {name: random_values(name, shape, seed=7) for name, shape in shapes.items()}
