"""What a device is fast at."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Whether it multiplies bfloat16 in hardware. Elsewhere torch emulates that, more slowly than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
