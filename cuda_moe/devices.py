"""Resolves `device=` arguments, and finds the current stream."""

import logging

import torch

Device = torch.device | str | int | None

logger = logging.getLogger("cuda_moe")


def choose_device(op: str, device: Device) -> torch.device:
    """Returns the CPU, or a GPU with its index. The default is the current GPU, if there is one."""
    if device is None and not torch.cuda.is_available():
        logger.warning("torch finds no NVIDIA GPU, so this runs on the CPU.")
        device = "cpu"
    try:
        chosen = torch.device("cuda" if device is None else device)
    except RuntimeError as error:
        raise ValueError(f"[{op}] {device!r} is not a device.") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"[{op}] device must be the CPU or a GPU that torch finds, not {chosen}.")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def get_raw_stream(index: int) -> int:
    """Returns the current stream's handle. `torch.cuda.current_stream` costs more than a launch."""
    return torch._C._cuda_getCurrentRawStream(index)
