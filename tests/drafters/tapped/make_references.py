"""Writes references.npz: what other implementations compute from the drafters in published.py.

They need a transformers of their own, so run this from the checkout in a separate environment:

    pip install torch transformers==5.15.0 speculators==0.9.0 && pip install --no-deps dflash==0.1.0
    python -m tests.drafters.tapped.make_references

For each case the file has the target's greedy `text`. `logits[n, d]` are for the token d places
after the next, when the reply has n + 1 tokens and every guess on the way there was right. To keep
the file small, they are those of only some `tokens[n, d]`.
"""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

os.environ["TORCHDYNAMO_DISABLE"] = "1"

import dflash.model
import numpy as np
import speculators.models as speculators
import torch
import transformers
from safetensors.torch import load_file
from speculators.models.mtp.model_definitions import mtp_model_classes

from tests.drafters.tapped import published
from tests.drafters.tapped.published import PROMPT

ROUNDS, AHEAD, KEPT = 10, 3, 12
_PLACES = range(len(PROMPT), len(PROMPT) + ROUNDS)  # of the newest token


def config_of(values):
    values = {k: v for k, v in values.items() if k != "architectures"}
    config = transformers.AutoConfig.for_model(**values)
    config._attn_implementation = "eager"
    return config


def fill(module, tensors, target):
    """The target lends the tables that the drafter does not store."""
    lent = {
        "embed_tokens.weight": target.get_input_embeddings().weight,
        "lm_head.weight": target.lm_head.weight,
    }
    lacking, extra = module.load_state_dict(lent | tensors, strict=False)
    assert all(name.startswith("verifier_") for name in lacking), lacking
    assert set(extra) <= set(lent), extra
    return module.eval()


def in_speculators_terms(config):
    """A flat config's layers, and the inputs of which layers it reads, if it says."""
    if "transformer_layer_config" in config:
        own = {k: v for k, v in config.items() if not k.startswith("speculators_")}
        return own | {"transformer_layer_config": config_of(own["transformer_layer_config"])}
    config = config | config.get("dflash_config", {})
    layers = {key: config[key] for key in published.QWEN3}
    outputs = config.get("target_layer_ids") or next(
        iter(config.get("eagle_config", {}).values()), []
    )
    inputs = [layer + 1 for layer in outputs] or None
    is_block = "block_size" in config
    names = ("block_size", "mask_token_id", "markov_rank", "confidence_head_with_markov")
    return {
        "transformer_layer_config": config_of(layers),
        "draft_vocab_size": config.get("draft_vocab_size", config["vocab_size"]),
        f"{'' if is_block else 'eagle_'}aux_hidden_state_layer_ids": inputs,
        **{name: config[name] for name in names if name in config},
        **({"enable_confidence_head": bool(config["markov_rank"])} if is_block else {}),
    }


def spread(logits, d2t, size):
    if d2t is None:
        return logits
    whole = torch.full((*logits.shape[:-1], size), -torch.inf)
    whole[..., torch.arange(len(d2t)) + d2t] = logits
    return whole


def eagle3(case, tensors, target, text, states):
    config = speculators.Eagle3SpeculatorConfig(**in_speculators_terms(case.config))
    tensors = {name.replace("midlayer", "layers.0"): value for name, value in tensors.items()}
    model, steps = fill(speculators.Eagle3DraftModel(config), tensors, target), []
    depth = target.config.num_hidden_layers
    taps = config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0]))
    features = torch.cat([states[tap] for tap in taps], -1)[:, :-1]
    model(features, text[:, 1:], torch.zeros_like(text[:, 1:]), ttt_steps=AHEAD)
    logits = torch.stack(steps, 1)[[place - 1 for place in _PLACES]]
    return spread(logits, tensors.get("d2t"), target.config.vocab_size), None


def block_in_speculators(case, tensors, target, text, states):
    is_dflash = case.config.get("speculators_model_type") == "dflash"
    kind = "DFlash" if is_dflash else "DSpark"
    config = getattr(speculators, f"{kind}SpeculatorConfig")(**in_speculators_terms(case.config))
    model = fill(getattr(speculators, f"{kind}DraftModel")(config), tensors, target)
    features = torch.cat([states[tap] for tap in config.aux_hidden_state_layer_ids], -1)
    anchors = torch.tensor(_PLACES), torch.ones(ROUNDS, dtype=torch.bool)
    with (
        patch("speculators.models.dflash.core.select_anchors", return_value=anchors),
        patch(f"{type(model).__module__}.compute_metrics", return_value=(0, {})) as metrics,
    ):
        ones = torch.ones_like(text)
        model(features, text, ones, states[-1], 0 * ones, max_anchors=ROUNDS)
    logits, _, chances, *_ = metrics.call_args.args
    first = 0 if config.sample_from_anchor else 1
    logits = logits.view(ROUNDS, config.block_size, -1)[:, first : first + AHEAD]
    if is_dflash or chances is None:
        chances = None
    else:
        chances = chances.view(ROUNDS, -1)[:, first : first + AHEAD].sigmoid()
    return spread(logits, tensors.get("d2t"), target.config.vocab_size), chances


def z_lab(case, tensors, target, text, states):
    model = fill(dflash.model.DFlashDraftModel(config_of(case.config)), tensors, target)
    features = dflash.model.extract_context_feature(states, model.target_layer_ids)
    scale = case.config["dflash_config"].get("input_embedding_scale", 1)
    rotate = dflash.model.apply_rotary_pos_emb

    def interleaved(q, k, cos, sin):  # as GPT-J pairs them; a score does not depend on the order
        return rotate(*(torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in (q, k)), cos, sin)

    rows = []
    for place in _PLACES:
        block = torch.tensor([[text[0, place], *[model.mask_token_id] * (model.block_size - 1)]])
        own = rotate if case.config.get("rope_is_neox_style", True) else interleaved
        with patch("dflash.model.apply_rotary_pos_emb", own):
            hidden = model(
                position_ids=torch.arange(place + model.block_size)[None],
                noise_embedding=target.get_input_embeddings().weight[block] * scale,
                target_hidden=features[:, :place],
            )
        rows.append(model.compute_logits(hidden, target.lm_head)[0, 1 : 1 + AHEAD])
    return torch.stack(rows), None


def gemma_dspark(case, tensors, target, text, states):
    """No package has it. These are transformers' Gemma layers and speculators' heads."""
    keys = {key: case.config[key] for key in [*published.GEMMA, "num_hidden_layers"]}
    config = config_of(keys)
    model = transformers.AutoModel.from_config(config).eval()
    assert not model.load_state_dict(tensors, strict=False).missing_keys
    linear = torch.nn.functional.linear
    taps = torch.cat([states[layer + 1] for layer in case.config["target_layer_ids"]], -1)
    context = torch.nn.functional.rms_norm(
        linear(taps, tensors["fc.weight"]),
        [config.hidden_size],
        tensors["hidden_norm.weight"],
        1e-5,
    )
    heads = speculators.DSparkDraftModel(
        speculators.DSparkSpeculatorConfig(
            **in_speculators_terms(published.CASES["dspark DeepSpec"].config)
        )
    )
    heads.load_state_dict({k: v for k, v in tensors.items() if "_head." in k}, strict=False)
    rows, chances, size, cap = [], [], case.config["block_size"], config.final_logit_softcapping
    for place in _PLACES:
        cache, known = transformers.DynamicCache(), context[:, :place]
        rope = model.rotary_emb(known, torch.arange(place)[None], "full_attention")
        for layer in model.layers:
            layer.self_attn(known, rope, None, shared_kv_states={}, past_key_values=cache)
        block = torch.tensor([[text[0, place], *[case.config["mask_token_id"]] * (size - 1)]])
        sees_all = {"full_attention": torch.zeros(1, 1, size, place + size)}
        hidden = model(block, sees_all, past_key_values=cache).last_hidden_state[0, :AHEAD]
        before = heads.markov_head.prev_embeddings(text[0, place : place + AHEAD])
        logits = cap * torch.tanh(heads.lm_head(hidden) / cap)
        rows.append(logits + heads.markov_head.markov_w2(before))
        chances.append(heads.confidence_head(torch.cat([hidden, before], -1)).sigmoid().ravel())
    return torch.stack(rows), torch.stack(chances)


def mtp(case, tensors, target, text, states):
    names = {
        "fc.": "input_proj.",
        "pre_fc_norm_embedding.": "token_layernorm.",
        "pre_fc_norm_hidden.": "hidden_layernorm.",
        "norm.": "final_layernorm.",
        "layers.0.": "",
    }
    own = {
        new + name.removeprefix(f"mtp.{old}"): value
        for name, value in tensors.items()
        for old, new in names.items()
        if name.startswith(f"mtp.{old}")
    }
    if experts := range(getattr(target.config, "num_experts", 0)):
        gate, up, down = (
            torch.stack([own.pop(f"mlp.experts.{i}.{role}_proj.weight") for i in experts])
            for role in ("gate", "up", "down")
        )
        own |= {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    layer = mtp_model_classes[case.target].first_layer_class(target.config).eval()
    layer.load_state_dict(own)
    rows = []
    for place in _PLACES:
        hidden = states[-1][:, :place]
        for _ in range(AHEAD):
            count = hidden.shape[1]
            positions = torch.arange(count)[None]
            output = layer(
                hidden,
                target.get_input_embeddings()(text[:, 1 : count + 1]),
                torch.full((count, count), -torch.inf).triu(1)[None, None],
                positions,
                target.model.rotary_emb(hidden, positions),
            )
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        rows.append(target.lm_head(hidden[0, place:]))
    return torch.stack(rows), None


def assistant(case, tensors, target, text, states):
    model = transformers.AutoModelForCausalLM.from_config(config_of(case.config)).eval()
    model.load_state_dict(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
    rows = []
    for place in _PLACES:
        shared = target(text[:, :place], return_shared_kv_states=True).shared_kv_states
        # The target's cache keeps this much of its window.
        kept = 1 - target.config.sliding_window
        shared["sliding_attention"] = tuple(x[:, :, kept:] for x in shared["sliding_attention"])
        hidden = states[-1][:, place - 1 : place]
        for token in text[0, place : place + AHEAD]:
            joined = torch.cat([target.get_input_embeddings()(token.view(1, 1)), hidden], -1)
            output = model(
                inputs_embeds=joined, position_ids=torch.tensor([[place]]), shared_kv_states=shared
            )
            hidden = output.last_hidden_state
            rows.append(output.logits[0, 0])
    return torch.stack(rows).view(ROUNDS, AHEAD, -1), None


def reference_for(case):
    if "dflash_config" in case.config and case.kind == "dflash":
        return z_lab
    if case.kind == "dspark" and case.target.startswith("gemma"):
        return gemma_dspark
    return {"eagle3": eagle3, "mtp": mtp, "assistant": assistant}.get(
        case.kind, block_in_speculators
    )


@torch.no_grad()
def main():
    arrays = {}
    for name, case in published.CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = published.make_target(Path(temporary, "target"), case.target)
            target = transformers.AutoModelForCausalLM.from_pretrained(
                folder, attn_implementation="eager", experts_implementation="eager"
            )
            draft = published.make_drafter(Path(temporary, "draft"), case)
            tensors = load_file((folder if draft == "mtp" else draft) / "model.safetensors")
            text = target.generate(torch.tensor([PROMPT]), max_new_tokens=ROUNDS + 8)
            states = target(text, output_hidden_states=True).hidden_states
            logits, chances = reference_for(case)(case, tensors, target, text, states)
        best = logits.topk(KEPT)
        arrays |= {
            f"{name}/text": text[0].numpy().astype(np.int16),
            f"{name}/tokens": best.indices.numpy().astype(np.int16),
            f"{name}/logits": best.values.numpy(),
        }
        if chances is not None:
            arrays[f"{name}/chances"] = chances.numpy()
    np.savez_compressed(Path(__file__).with_name("references.npz"), **arrays)


if __name__ == "__main__":
    main()
