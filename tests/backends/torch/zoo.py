"""Tiny random transformers models, one of each kind that the torch back end treats differently."""

import numpy as np
import torch
import transformers

from forerun.backends.torch.device import using_threads
from tests.tiny import VOCAB_SIZE, byte_tokenizer

WINDOW = 8
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.3,  # large enough for the past to matter to the logits
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_HEADS = {"num_attention_heads": 4, "max_position_embeddings": 128}
_GROUPED = {**_HEADS, "num_key_value_heads": 2, "intermediate_size": 48}
_MIXED = {
    **_GROUPED,
    "head_dim": 8,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_CONFIGS = {
    "llama": _GROUPED,
    "gpt2": _HEADS,
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0},
    "gemma3_text": _MIXED,
    "gpt_oss": {**_MIXED, **_EXPERTS},
    "phi": _GROUPED,
    "phi3": _GROUPED,
    "gpt_neox": {**_HEADS, "intermediate_size": 48},
    "mixtral": {**_GROUPED, **_EXPERTS},
    "bloom": {"num_attention_heads": 4},
    "falcon": {**_HEADS, "alibi": True},
    "gpt_neo": {**_HEADS, "attention_types": [[["local", "global"], 1]], "window_size": WINDOW},
    "roformer": {**_HEADS, "intermediate_size": 48, "is_decoder": True},
    "openai-gpt": _HEADS,
    "recurrent_gemma": {**_GROUPED, "block_types": ["recurrent", "attention"], "lru_width": 32},
    "mamba": {"state_size": 4},
    "rwkv": {"rescale_every": 1},
    "qwen3_5_text": {
        **_GROUPED,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}


def make_model(model_type, **changes):
    options = {**_COMMON, **_CONFIGS[model_type], **changes}
    config = transformers.AutoConfig.for_model(model_type, **options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def make_tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer())


def save_model(module, folder):
    module.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
@using_threads(1)  # more only wait for each other
def plain_logits(module, tokens):
    """transformers' own logits for every position, without a cache."""
    return module(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].float().numpy()


@using_threads(1)
def greedy(module, prompt_ids, max_tokens):
    """transformers' own reply."""
    ids = torch.tensor([prompt_ids])
    output = module.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens
    )
    return output[0, len(prompt_ids) :].tolist()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(1, 256, count).tolist()
