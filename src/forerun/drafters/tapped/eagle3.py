"""EAGLE-3 (Li et al. 2025), as its authors, SpecForge, DeepSpec and speculators store it."""

from dataclasses import replace

import numpy as np

from forerun.arrays import Floats
from forerun.backends.native.matrix import multiply
from forerun.drafters.tapped import published
from forerun.drafters.tapped.published import Source, read_taps
from forerun.drafters.tapped.stepwise import EagleDrafter, Joining
from forerun.models import blocks
from forerun.models.spec import Linear, Values

_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(EagleDrafter):
    name = "eagle3"

    def __init__(self, source: Source) -> None:
        config, info = source.config, source.target.info
        own = published.layer_config(config)
        if not published.is_nested(config) and blocks.num_layers(own) > 1:
            raise own.unsupported(
                "num_hidden_layers", "several layers that each read the embedding"
            )
        for key in ("parallel_drafting", "ptd_token_id"):
            config.refuse(key, "P-EAGLE's parallel drafting")
        if not config.nested("eagle_config").flag("use_aux_hidden_state", True):
            raise config.unsupported(
                "use_aux_hidden_state", "an EAGLE-3 that reads no inner layers"
            )
        self.taps = taps = (
            read_taps(config, "target_layer_ids", outputs=True)  # DeepSpec
            or read_taps(config, _TAPS, outputs=False)  # speculators
            or read_taps(config.nested("eagle_config"), _TAPS, outputs=True)  # SpecForge
            or published.usual_taps(info.num_layers)
        )
        spec = source.checked(config, published.plain_decoder(own, ("llama", "qwen3")), taps)
        weights = source.checkpoint.weights()

        # The original and SpecForge call their one layer `midlayer`.
        prefix = "midlayer." if any(n.startswith("midlayer.") for n in weights) else "layers.0."
        spec = published.renamed(spec, "layers.0.", prefix)
        first, size, width = spec.attentions[0], spec.hidden_size, info.hidden_size
        assert first.k_proj and first.v_proj
        q, k, v = (replace(p, inputs=2 * size) for p in (first.q_proj, first.k_proj, first.v_proj))
        joined = replace(first, q_proj=q, k_proj=k, v_proj=v)
        super().__init__(
            source, spec.with_attention(lambda a: joined if a is first else a), weights
        )

        # The taps, side by side, may have one norm over all and then one for each.
        norms = [[Values("input_norm", (len(taps) * width,))]] * config.flag("norm_before_fc")
        if config.flag("fc_norm"):
            norms.append([Values(f"fc_norm.{i}", (width,)) for i in range(len(taps))])
        self._norms = [np.stack(list(map(self._tensors.values, group))) for group in norms]
        self._fc = self._tensors.stacked(Linear("fc", size, len(taps) * width))[0].layout
        self.reading.read_shares[self._fc] = 1  # no op, but packed and priced with that program

        state_norm = replace(spec.norm, name=f"{prefix}hidden_norm")
        joining = Joining(first.pre_norm, state_norm, None, config.flag("norm_before_residual"))
        self._record_programs(joining, feeds_normed=config.flag("norm_output"))
        self._finish(self._head)

    def _fuse(self, taps: Floats) -> Floats:
        for weights in self._norms:  # (groups, the width of each)
            x = taps.reshape(len(taps), *weights.shape)
            with np.errstate(all="ignore"):  # whatever overflows only spoils a guess
                x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.norm.eps) * weights
            taps = x.reshape(taps.shape)
        return multiply(self._matrices[self._fc], taps, self._threads)
