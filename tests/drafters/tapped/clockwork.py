"""Targets that count, and drafters built by hand to guess them right every time.

A state is one-hot: it stands for a number modulo COUNT. The target writes the token whose number
is STEP more than the last. Each drafter is right only if its taps, its positions and its token ids
all are: it checks its inputs against each other, and a mismatch votes for a wrong token.
"""

import numpy as np
from safetensors.numpy import load_file

from forerun.checkpoint.filenames import HEADS_FILE
from tests.drafters.tapped import published
from tests.drafters.tapped.published import Case
from tests.tiny import FAMILIES, make_checkpoint, save_tensors, write_json

COUNT, SIZE, STEP, VOCAB_SIZE, HEAD, BLOCK, THETA = 29, 32, 4, 40, 64, 5, 100.0
IDS = np.sort(np.random.default_rng(0).choice(VOCAB_SIZE - 1, COUNT, replace=False))
ROOT = SIZE**0.5  # a one-hot state's height after a norm
SIGNS = np.resize([1.0, -1.0], SIZE)  # in the last norm, so that the tap before it differs
TAPS = [1, 2, 3]
_SIZES = {"hidden_size": SIZE, "intermediate_size": SIZE, "vocab_size": VOCAB_SIZE}
_LAYERS = published.LAYERS | _SIZES | {"num_attention_heads": 1, "num_key_value_heads": 1}
_LAYERS |= {"head_dim": HEAD, "attention_bias": True, "rope_theta": THETA}
_TRIMMED = {"draft_vocab_size": COUNT}
_GEMMA = published.GEMMA | _SIZES | {"final_logit_softcapping": None, "num_hidden_layers": 2}


def text(length, start=0):
    return IDS[(start + STEP * np.arange(length)) % COUNT].tolist()


def plus(amount):
    """The matrix that adds this to a state's number."""
    matrix = np.zeros((SIZE, SIZE))
    matrix[:COUNT, :COUNT] = np.roll(np.eye(COUNT), amount, axis=0)
    return matrix


def by_token(matrix):
    table = np.zeros((VOCAB_SIZE, SIZE))
    table[IDS] = matrix[:COUNT]
    return table


def blank(tensors, norm=1):
    """Layers that add nothing."""
    return {
        name: np.full(v.shape, norm if "norm" in name else int("scalar" in name), np.float32)
        for name, v in tensors.items()
    }


def make_target(folder, family):
    """In Qwen3 each layer adds 1, so that every tap differs. Elsewhere the output layer adds."""
    config = {"qwen3": {"num_hidden_layers": STEP}, "gemma4_text": _GEMMA}.get(family)
    config = (config or FAMILIES[family]) | _SIZES | {"model_type": family}
    make_checkpoint(folder, **config)
    offset = family == "qwen3_5_text"  # its norms are 1 + weight
    tensors = blank(load_file(folder / "model.safetensors"), 1 - offset)
    tensors["model.embed_tokens.weight"] = by_token(plus(0)) / (ROOT if "gemma" in family else 1)
    tensors["model.norm.weight"] = SIGNS - offset
    tensors["lm_head.weight"] = 3 * by_token(plus(0 if family == "qwen3" else STEP)) * SIGNS
    for layer in range(STEP if family == "qwen3" else 0):
        prefix = f"model.layers.{layer}.mlp"
        tensors[f"{prefix}.gate_proj.weight"] = 20 / ROOT * plus(0)
        tensors[f"{prefix}.up_proj.weight"] = plus(0) / (20 * ROOT)
        tensors[f"{prefix}.down_proj.weight"] = plus(1) - plus(0)
    if offset:
        tensors |= blank(published.mtp_tensors(published.read_config(folder)), 0)
        tensors["mtp.fc.weight"] = _checking() / ROOT
        tensors["mtp.pre_fc_norm_hidden.weight"] = tensors["mtp.norm.weight"] = SIGNS - 1
    save_tensors(folder / "model.safetensors", tensors)
    return folder


def _checking():
    """[a token, the state before it] -> the token's state, if the two agree."""
    return np.hstack([plus(0) + 3 * plus(1), -3 * plus(1 + STEP)])


def _looking_back(prefix, distance, sharpness):
    """Queries and keys by which each row attends to the row that far before it."""
    angles = -distance * THETA ** (-np.arange(0, HEAD, 2) / HEAD)
    return {
        f"{prefix}.q_proj.bias": sharpness * np.concatenate([np.cos(angles), np.sin(angles)]),
        f"{prefix}.k_proj.bias": np.repeat([1.0, 0.0], HEAD // 2),
    }


def _fusing():
    """The taps -> the state of the token that they came from, if they agree."""
    first, second, third = (plus(-tap) for tap in TAPS)
    return np.hstack([first, 3 * plus(1) @ second, -3 * plus(1) @ third])


def make_eagle3(folder):
    """Its attention checks the state against the token of the row before."""
    config = _LAYERS | _TRIMMED | {"model_type": "llama", "eagle_aux_hidden_state_layer_ids": TAPS}
    config["architectures"] = ["LlamaForCausalLMEagle3"]
    tensors = blank(published.drafter_tensors(Case("eagle3", config, own=("lm_head",))))
    tensors |= _looking_back("midlayer.self_attn", 1, 100)
    tensors["midlayer.self_attn.v_proj.weight"][:SIZE, :SIZE] = plus(0) / ROOT
    tensors["midlayer.self_attn.o_proj.weight"][:, :SIZE] = plus(STEP) - plus(0)
    tensors["fc.weight"] = _fusing()
    tensors["lm_head.weight"] = 3 * (plus(STEP) - 3 * plus(1))[:COUNT]
    return published.write_drafter(folder, config, tensors | _offsets())


def make_block(folder, kind):
    """Each slot reads the cache a block before its own position."""
    extra = {"markov_rank": SIZE, "enable_confidence_head": True} if kind == "dspark" else {}
    layers = _LAYERS | {"model_type": "qwen3"}
    config = published.speculators(kind, layers, aux_hidden_state_layer_ids=TAPS, **_TRIMMED)
    config |= {"block_size": BLOCK, "mask_token_id": VOCAB_SIZE - 1, **extra}
    tensors = blank(published.drafter_tensors(Case(kind, config, own=("lm_head",))))
    tensors |= _looking_back("layers.0.self_attn", BLOCK, 1)
    tensors["layers.0.self_attn.q_norm.weight"] *= 50
    tensors["layers.0.self_attn.v_proj.weight"][:SIZE] = plus(0)
    tensors["layers.0.self_attn.o_proj.weight"][:, :SIZE] = 100 * plus(0)
    tensors["fc.weight"] = _fusing()
    ahead = STEP * (BLOCK + (kind == "dspark"))
    tensors["lm_head.weight"] = 3 * plus(ahead)[:COUNT]
    if kind == "dspark":  # the slots prefer a wrong token, which only the Markov head rules out
        tensors["lm_head.weight"] += 6 * plus(ahead + 7)[:COUNT]
        tensors["markov_head.markov_w1.weight"] = by_token(plus(0))
        tensors["markov_head.markov_w2.weight"] = -50 * plus(STEP + 7)[:COUNT]
        tensors["confidence_head.proj.bias"] += 5
    return published.write_drafter(folder, config, tensors | _offsets())


def make_assistant(folder):
    config = published.assistant("gemma4_assistant", _GEMMA, use_ordered_embeddings=True)
    config |= {"backbone_hidden_size": SIZE, "num_centroids": 10, "centroid_intermediate_top_k": 1}
    random = published.drafter_tensors(Case("assistant", config))
    tensors, ordering = blank(random), random["masked_embedding.token_ordering"]
    tensors["pre_projection.weight"] = _checking() * np.concatenate([np.ones(SIZE), SIGNS / ROOT])
    tensors["post_projection.weight"] = np.diag(SIGNS)
    tensors["model.embed_tokens.weight"] = table = 3 * by_token(plus(STEP))
    tensors["masked_embedding.centroids.weight"] = table[ordering].reshape(10, -1, SIZE).sum(1)
    return published.write_drafter(
        folder, config, tensors | {"masked_embedding.token_ordering": ordering}
    )


def make_medusa(folder):
    folder.mkdir()
    heads = {f"{k}.0.weight": 3 * by_token(plus(STEP * (k + 1))) * SIGNS for k in range(4)}
    save_tensors(folder / HEADS_FILE, heads)
    write_json(folder / "config.json", {"medusa_num_heads": 4})
    return folder


def _offsets():
    return {"d2t": IDS - np.arange(COUNT), "t2d": np.isin(np.arange(VOCAB_SIZE), IDS)}


KINDS = {
    "eagle3": ("qwen3", make_eagle3),
    "dflash": ("qwen3", lambda folder: make_block(folder, "dflash")),
    "dspark": ("qwen3", lambda folder: make_block(folder, "dspark")),
    "mtp": ("qwen3_5_text", lambda folder: "mtp"),
    "assistant": ("gemma4_text", make_assistant),
    "medusa": ("qwen3", make_medusa),
}


def make_pair(folder, kind):
    family, make = KINDS[kind]
    return make_target(folder / "target", family), make(folder / "draft")
