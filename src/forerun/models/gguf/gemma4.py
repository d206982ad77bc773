"""Gemma 4's GGUF files, whose header gives sizes for each layer."""

from typing import Any

from forerun.models.fields import Fields
from forerun.models.gguf import experts
from forerun.models.gguf.dialect import Dialect

_UNTURNED = 1e20  # a divisor above this stands for a pair that RoPE leaves alone


def _settings(header: Fields, config: dict[str, Any]) -> dict[str, Any]:
    count = config["num_hidden_layers"]
    slides = header.flags("attention.sliding_window_pattern", count)
    kv_heads = header.counts("attention.head_count_kv", count)
    sizes = {False: config["head_dim"], True: header.count("attention.key_length_swa")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if header.count(key, sizes[True]) != sizes[True]:
            raise header.unsupported(key, "sliding layers that use part of a head")
    shared = header.count("attention.shared_kv_layers", 0, low=0, high=count - 1)
    inner = header.counts("feed_forward_length", count)
    if inner not in ([inner[0]] * (count - shared) + [inner[0] * n] * shared for n in (1, 2)):
        raise header.unsupported("feed_forward_length", "MLPs of several widths")
    settings = {
        "layer_types": ["sliding_attention" if flag else "full_attention" for flag in slides],
        "per_layer_config": {
            i: {"head_dim": sizes[flag], "num_key_value_heads": heads}
            for i, (flag, heads) in enumerate(zip(slides, kv_heads, strict=True))
        },
        "sliding_window": header.count("attention.sliding_window"),
        "num_kv_shared_layers": shared,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": header.count("embedding_length_per_layer_input", 0, low=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": header.optional_number("final_logit_softcapping"),
        "rope_parameters": _ropes(header, config),
        "rope_scaling": None,
    }
    if header.count("expert_count", 0, low=0):
        mixture = experts.settings(header)
        settings |= {"enable_moe_block": True, "top_k_experts": mixture["num_experts_per_tok"]}
        settings |= mixture
    header.values.get("expert_feed_forward_length")  # files without experts may have it too
    return settings


def _ropes(header: Fields, config: dict[str, Any]) -> dict[str, Any]:
    scaling, pairs = config["rope_scaling"], config["head_dim"] // 2
    divisors = scaling["divisors"] or []
    turned = divisors.count(1)
    is_usual = len(divisors) == pairs and all(d > _UNTURNED for d in divisors[turned:])
    if not is_usual or scaling["rope_type"] != "default" or config["partial_rotary_factor"] != 1:
        raise header.unsupported("rope_freqs.weight", "a RoPE that Gemma 4 does not have")
    return {
        "sliding_attention": {"rope_theta": header.number("rope.freq_base_swa", 1e4)},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": config["rope_theta"],
            "partial_rotary_factor": min(1, (turned + 0.5) / pairs),  # it is rounded down
        },
    }


DIALECT = Dialect(
    "gemma4",
    _settings,
    {
        **{name.removeprefix("mlp."): stored for name, stored in experts.TENSORS.items()},
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm": "post_ffw_norm",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale",
    },
    per_layer=("attention.head_count_kv", "feed_forward_length"),
    space_first=False,
)
