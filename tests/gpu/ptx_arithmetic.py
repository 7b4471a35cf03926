"""The PTX instructions that each thread computes by itself, for all threads at once.

A register is an array of uint64, one for each thread. Operands are read with `read(name, type)`.
"""

import operator

import ml_dtypes
import numpy as np

from tests.gpu.strict import flushed, roughened

TYPES = dict(f32=np.float32, f64=np.float64, f16=np.float16, bf16=ml_dtypes.bfloat16, pred=np.uint8)
for _bits in 8, 16, 32, 64:
    TYPES |= {f"s{_bits}": f"int{_bits}", f"u{_bits}": f"uint{_bits}", f"b{_bits}": f"uint{_bits}"}
TYPES = {name: np.dtype(dtype) for name, dtype in TYPES.items()}

_PLAIN = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "abs": np.abs,
    "neg": np.negative, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "min": np.fmin, "max": np.fmax, "ex2": np.exp2, "sqrt": np.sqrt,
    "lg2": np.log2, "rcp": np.reciprocal, "rsqrt": lambda x: 1 / np.sqrt(x.astype(float)),
    "fma": lambda a, b, c: a.astype(np.longdouble) * b.astype(float) + c.astype(float),
}  # fmt: skip


def decode(register, kind):
    bits = register & 1 if kind == "pred" else register
    return bits.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def encode(value, kind):
    value = value.astype(TYPES[kind])
    return (value if kind[0] == "s" else value.view(f"u{value.itemsize}")).astype(np.uint64)


def compare(how, a, b):
    unordered = (a != a) | (b != b)
    if how in ("nan", "num"):
        return unordered == (how == "nan")
    return np.where(unordered, len(how) == 3, getattr(operator, how[:2])(a, b))


def _permute(a, b, selector):
    """Each nibble of the selector picks one of the eight bytes, or its sign."""
    both, result = a | b << 32, 0
    for i in range(4):
        nibble = selector >> 4 * i & 15
        byte = both >> 8 * (nibble & 7) & 255
        result |= np.where(nibble > 7, 255 * (byte >> 7), byte) << 8 * i
    return result


def _integer_product(words, operands, read):
    kind = words[-1]
    wide = f"{kind[0]}{min(64, 2 * int(kind[1:]))}"
    product = read(operands[0], kind).astype(TYPES[wide]) * read(operands[1], kind)
    if "hi" in words:
        assert kind != wide
        product >>= int(kind[1:])
    kind = wide if "wide" in words else kind
    added = read(operands[2], kind) if words[0] == "mad" else 0
    return encode(product.astype(TYPES[kind]) + added, kind)


def compute(words, operands, read):
    """The result of an instruction such as ["add", "f32"]."""
    name, kind = words[0], words[-1]
    if name == "selp":
        return np.where(read(operands[2], "pred"), *(read(a, "b64") for a in operands[:2]))
    if name == "cvt" and "rmi" in words:
        return encode(np.floor(read(operands[0], kind)), words[-2])
    if name == "cvt":  # It may pack two results, the first in the upper half.
        halves = [encode(read(a, kind), words[-2].removesuffix("x2")) for a in operands]
        return halves[0] << 16 | halves[1] if len(halves) == 2 else halves[0]
    if kind.endswith("x2"):
        pair = read(operands[0], "b64")
        return {"abs": pair & 0x7FFF7FFF, "neg": pair ^ 0x80008000}[name]
    if name in ("mul", "mad") and kind[0] in "su":
        return _integer_product(words, operands, read)
    x = [flushed(read(a, kind)) if "ftz" in words else read(a, kind) for a in operands]
    if name == "prmt":
        return _permute(*(a.astype(np.uint64) for a in x))
    if name == "bfe":
        spare = int(kind[1:]) - x[2]
        result = x[0] << (spare - x[1]) >> spare
    elif name in ("shl", "shr"):
        shift = read(operands[1], "u32").astype(TYPES[kind])
        result = x[0] << shift if name == "shl" else x[0] >> shift
    elif name in ("div", "rem") and kind[0] in "su":
        result = np.fmod(*x) if name == "rem" else (x[0] - np.fmod(*x)) // x[1]
    elif "NaN" in words:
        result = getattr(np, f"{name}imum")(*x)
    else:
        result = _PLAIN[name](*x).astype(TYPES[kind])
    if kind == "f32" and ("approx" in words or "full" in words):
        result = roughened(result)
    return encode(flushed(result) if "ftz" in words else result, kind)
