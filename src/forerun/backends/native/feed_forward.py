"""The ops of a layer's feed-forward part: an MLP, a mixture of experts, or several side by side."""

from forerun._kernels import Epilogue, Weighting
from forerun.backends.native.recorder import Recorder
from forerun.models.spec import Mlp, Parallel, Router


def feed_forward(part: Mlp | Parallel, ops: Recorder, x: int, multiplier: float) -> None:
    """x += multiplier * part(x)."""
    if isinstance(part, Mlp):
        _add_mlp(part, ops, x, x, multiplier)
        return
    total = ops.buffer("total", part.mlps[0].down_proj.outputs)
    ops.add(ops.program.zeros, x, total)
    for mlp in part.mlps:
        _add_mlp(mlp, ops, x, total, 1 if part.post_norm else multiplier)
    if part.post_norm:
        ops.add_normalized(total, x, part.post_norm, multiplier)
    else:
        ops.add(ops.program.add, total, x)


def _add_mlp(mlp: Mlp, ops: Recorder, x: int, out: int, multiplier: float) -> None:
    if not mlp.router:
        gated = ops.gate(mlp.gate_proj, mlp.up_proj, mlp.activation, x, mlp.pre_norm)
        ops.add_projection(mlp.down_proj, gated, out, mlp.post_norm, multiplier)
        return
    answers = _ask_experts(mlp, mlp.router, ops, x)
    if not mlp.post_norm:
        ops.add(ops.program.mix, answers, out, multiplier)
        return
    update = ops.buffer("update", mlp.down_proj.outputs)
    ops.add(ops.program.zeros, x, update)
    ops.add(ops.program.mix, answers, update, 1.0)
    ops.add_normalized(update, out, mlp.post_norm, multiplier)


def _ask_experts(mlp: Mlp, router: Router, ops: Recorder, x: int) -> int:
    """Returns a buffer with a row for each token and chosen expert."""
    scores, top_k = ops.project("scores", x, router.pre_norm, router.proj), router.top_k
    rows = ops.buffer("routed", mlp.down_proj.outputs, top_k)
    scales = router.scales and ops.tensors.values(router.scales)
    ops.add(ops.program.route, scores, x, rows, top_k, Weighting[router.weighting], scales)
    gated = ops.gate(mlp.gate_proj, mlp.up_proj, mlp.activation, rows, mlp.pre_norm, top_k)
    (down,) = ops.tensors.stacked(mlp.down_proj)
    ops.multiply(down, gated, rows, Epilogue.store, top_k=top_k)
    return rows
