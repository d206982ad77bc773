"""What GGUF files say about a mixture of experts, in every family that has one."""

from forerun.models.fields import Fields

TENSORS = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.{}.gate_proj": "ffn_gate_exps",
    "mlp.experts.{}.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.experts.{}.down_proj": "ffn_down_exps",
}


def settings(header: Fields) -> dict[str, int]:
    return {
        "num_experts": header.count("expert_count"),
        "num_experts_per_tok": header.count("expert_used_count"),
        "moe_intermediate_size": header.count("expert_feed_forward_length"),
    }
