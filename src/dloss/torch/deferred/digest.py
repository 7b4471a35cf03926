"""A hash of each row of a tensor, to tell later whether it has changed."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Elements at a time: few enough for a processor's cache, or enough to hide a device's launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**25


def _factors(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Scrambled, so that order matters; and odd, so that no change to one element is lost."""
    spread = torch.arange(1, count + 1, device=device) * 0x5851F42D4C957F2D
    return (spread >> 29 ^ spread | 1).to(dtype)


def digest(a: torch.Tensor) -> torch.Tensor:
    """The sums wrap, which would cancel flipped signs in pairs. So high bits are folded down."""
    bits = torch.atleast_2d(a.detach()).view(_INTEGERS[a.itemsize])
    most, each = _CPU_BLOCK if a.is_cpu else _DEVICE_BLOCK, bits[:1].numel()
    if bits.ndim > 2 and each > most:
        return torch.stack([digest(part) for part in bits])
    factors = _factors(bits.shape[-1], bits.dtype, a.device)
    blocks = bits.split(max(1, most // max(1, each)))
    mixed = ((block >> 4 * a.itemsize).bitwise_xor_(block).mul_(factors) for block in blocks)
    return torch.cat([block.sum(-1, dtype=bits.dtype) for block in mixed])
