"""Which part of a cache each layer of a model has."""

from collections.abc import Mapping

from forerun._kernels import PAGE, CacheShape, ConvolutionShape, DeltaShape, Dtype, KeysAndValues
from forerun.backends.interface import CacheBounds
from forerun.models.spec import Attention, DeltaNet, Layer, ShortConvolution


class CacheLayout:
    """Each dict takes a layer to its number among the parts of that kind."""

    def __init__(
        self, layers: Mapping[int, Layer], dtype: str, max_context: int, *, keeps_past: bool = False
    ) -> None:
        """With `keeps_past`, layers that see only a window still forget nothing."""
        self.attention: dict[int, int] = {}
        self.convolutions: dict[int, int] = {}
        self.deltas: dict[int, int] = {}
        attention, convolutions = list[KeysAndValues](), list[ConvolutionShape]()
        deltas: list[DeltaShape] = []
        for index, mixer in ((index, layer.mixer) for index, layer in layers.items()):
            if isinstance(mixer, Attention) and mixer.shares is not None:
                self.attention[index] = self.attention[mixer.shares]
            elif isinstance(mixer, Attention):
                self.attention[index] = len(attention)
                window = mixer.window if mixer.window < max_context else 0
                attention.append(
                    KeysAndValues(mixer.num_kv_heads, mixer.head_dim, window, keeps_past)
                )
            if isinstance(mixer, ShortConvolution | DeltaNet):
                self.convolutions[index] = len(convolutions)
                convolutions.append(ConvolutionShape(*mixer.convolution.weight.shape))
            if isinstance(mixer, DeltaNet):
                self.deltas[index] = len(deltas)
                heads = mixer.num_key_heads, mixer.num_heads
                deltas.append(DeltaShape(*heads, mixer.key_dim, mixer.head_norm.size, mixer.tiled))
        self.shape = CacheShape(attention, convolutions, deltas, Dtype[dtype])

    @property
    def bytes_per_token(self) -> int:
        return (self.shape.whole_page_bytes + self.shape.sliding_page_bytes) // PAGE

    @property
    def bounds(self) -> CacheBounds | None:
        shape = self.shape
        if not shape.window and not shape.record_bytes:
            return None
        # The window is kept with a page to spare, and has a part of a page at either end. A saved
        # state has its own copy of the last page.
        return CacheBounds(
            sliding_bytes_per_token=shape.sliding_page_bytes // PAGE,
            sliding_tokens=shape.window + 3 * PAGE,
            state_bytes=shape.state_bytes + shape.whole_page_bytes + shape.sliding_page_bytes,
        )
