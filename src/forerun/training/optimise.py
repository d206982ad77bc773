"""The optimiser's loop, with its schedule, time budget and checkpoints."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from forerun.digest import digest
from forerun.errors import ForerunError, log
from forerun.training import storage
from forerun.training.destination import Run
from forerun.training.replies import Replies

_SAVE_EVERY_S = 60.0
_WARM_UP = 0.05  # of the schedule
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def make_batches(sizes: Mapping[str, float], epochs: int) -> list[list[str]]:
    """Shuffle the keys for each epoch, and group them so that a batch's sizes add up to about 1."""
    batches: list[list[str]] = []
    for epoch in range(epochs):
        room = 0.0
        # Sorted by a hash, because no library promises the same shuffle in its next release.
        for key in sorted(sizes, key=lambda key: digest([epoch, key])):
            if sizes[key] > room:
                batches.append([])
                room = 1.0
            batches[-1].append(key)
            room -= sizes[key]
    return batches


def rate_share(done: float) -> float:
    """A short rise from a tenth of the peak, then a straight fall to 0."""
    return min(0.1 + 0.9 * done / _WARM_UP, (1 - done) / (1 - _WARM_UP))


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulating it is slower than f32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def fit(
    module: torch.nn.Module,
    replies: Replies,
    batches: list[list[str]],
    run: Run,
    device: torch.device,
    checkpoint: Path,
    seconds: float,
    on_step: Callable[[str], None],
) -> Run:
    """Carry `run` on for at most `seconds`. The schedule ends with the batches or with the time."""
    module.to(device)
    # Each takes 16 bytes with its gradient and Adam's two moments, and 12 in a checkpoint.
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(
        [{"params": [parameter]} for parameter in parameters.values()],
        betas=(0.9, 0.98),
        fused=device.type in ("cpu", "cuda"),
    )
    rates = [run.recipe["learning_rate"] * _multiple(module, name) for name in parameters]
    if run.step:
        _restore(checkpoint, parameters, optimizer)
    first, bf16, start = run, has_bf16(device), time.monotonic()
    log.info("training on %s in %s", device, "bf16" if bf16 else "f32")
    save_at = start + _SAVE_EVERY_S
    mean_loss = None
    while run.done < 1:
        examples = [replies.read(key) for key in batches[run.step % len(batches)]]
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = module(examples, run.step)
        loss.backward()
        if not math.isfinite(torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)):
            raise ForerunError(f"training diverged at step {run.step + 1}; lower --learning-rate")
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * rate_share(run.done)
        optimizer.step()
        optimizer.zero_grad()

        now = time.monotonic()
        by_time = first.done + (1 - first.done) * (now - start) / max(seconds, 1e-9)
        done = min(1.0, max((run.step + 1) / len(batches), by_time))
        run = replace(run, step=run.step + 1, done=done, seconds=first.seconds + now - start)
        mean_loss = loss.item() if mean_loss is None else 0.9 * mean_loss + 0.1 * loss.item()
        on_step(f"loss {mean_loss:.3f}")
        if now >= save_at and done < 1:
            _save(checkpoint, parameters, optimizer, run)
            saved = time.monotonic()
            # A slow disk gets fewer checkpoints: about a twentieth of the time, within limits.
            save_at = saved + min(max(_SAVE_EVERY_S, 20 * (saved - now)), 10 * _SAVE_EVERY_S)
    return run


def _multiple(module: torch.nn.Module, parameter: str) -> float:
    """Of the learning rate: the module's `rate`, unless a part has `rates` by parameters' names."""
    owner, _, name = parameter.rpartition(".")
    rates: Mapping[str, float] = getattr(module.get_submodule(owner), "rates", {})
    return rates.get(name, getattr(module, "rate", 1))


def _save(
    path: Path,
    parameters: Mapping[str, torch.nn.Parameter],
    optimizer: torch.optim.Optimizer,
    run: Run,
) -> None:
    tensors = {}
    for name, parameter in parameters.items():
        tensors[f"weight/{name}"] = parameter.detach().contiguous()
        if state := optimizer.state.get(parameter):  # none until it has had a gradient
            tensors |= {f"{moment}/{name}": state[moment].contiguous() for moment in _MOMENTS}
    storage.save_tensors(save_file, tensors, path, asdict(run))


def _restore(
    path: Path, parameters: Mapping[str, torch.nn.Parameter], optimizer: torch.optim.Optimizer
) -> None:
    state = optimizer.state_dict()
    with storage.open_tensors(path, "pt") as (file, _), torch.no_grad():
        stored = set(file.keys())
        for index, (name, parameter) in enumerate(parameters.items()):
            parameter.copy_(file.get_tensor(f"weight/{name}"))
            if f"step/{name}" in stored:
                moments = {key: file.get_tensor(f"{key}/{name}").clone() for key in _MOMENTS}
                state["state"][index] = moments
    optimizer.load_state_dict(state)
