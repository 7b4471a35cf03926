"""A hash of each row of a tensor, to tell later whether it has changed."""

import torch

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Elements at a time: few enough for a processor's cache, or enough to hide a device's launches.
_CPU_BLOCK, _DEVICE_BLOCK = 2**18, 2**25


def _factors(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Scrambled, so that order matters; and odd, so that no change to one element is lost."""
    spread = torch.arange(1, count + 1, device=device) * 0x5851F42D4C957F2D
    return (spread >> 29 ^ spread | 1).to(dtype)


def digest(a: torch.Tensor) -> torch.Tensor:
    """The sums wrap, which would cancel flipped signs in pairs. So high bits are folded down."""
    bits = torch.atleast_2d(a.detach()).view(_INTEGERS[a.itemsize])
    factors = _factors(bits.shape[-1], bits.dtype, a.device)
    rows = max(1, (_CPU_BLOCK if a.is_cpu else _DEVICE_BLOCK) // max(1, len(factors)))
    mixed = (
        (block >> 4 * a.itemsize).bitwise_xor_(block).mul_(factors) for block in bits.split(rows)
    )
    return torch.cat([block.sum(-1, dtype=bits.dtype) for block in mixed])
