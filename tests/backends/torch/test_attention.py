"""The guards for GPUs, with the processor standing in for them."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from forerun.backends.torch import network
from forerun.backends.torch.device import safe_attention
from forerun.backends.torch.loading import wrap_model


class Spy(TorchFunctionMode):
    """Notes, for each call of fused attention, whether it got views and whether cuDNN may run."""

    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            tensors = filter(torch.is_tensor, [*args, *kwargs.values()])
            views = not all(tensor.is_contiguous() for tensor in tensors)
            self.calls.add((views, torch.backends.cuda.cudnn_sdp_enabled()))
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    ("device", "views", "cudnn"), [("cpu", True, True), ("mps", False, True), ("cuda", True, False)]
)
def test_what_attention_is_given(device, views, cudnn):
    query, key, value = torch.arange(192.0).sin().view(3, 1, 2, 8, 4)[:, :, :, :5]
    with Spy() as spy, safe_attention(torch.device(device)):
        result = scaled_dot_product_attention(query, key, value=value, scale=0.3)
    assert spy.calls == {(views, cudnn)}
    torch.testing.assert_close(result, (query @ key.mT * 0.3).softmax(-1) @ value)


def test_the_callers_setting_outlives_a_failed_pass():
    with pytest.raises(MemoryError), safe_attention(torch.device("cuda")):
        raise MemoryError
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_every_pass_of_a_model_is_guarded(tiny_target, monkeypatch, device):
    monkeypatch.setattr(network, "safe_attention", lambda _: safe_attention(torch.device(device)))
    with Spy() as spy:  # loading runs the model's own attention, and then ours over a cache
        wrap_model(AutoModelForCausalLM.from_pretrained(tiny_target), threads=1)
    views, cudnn = map(any, zip(*spy.calls, strict=True))
    assert (views, cudnn) == (device == "cuda", device == "mps")
