"""How each dtype lies in memory, and its conversion to and from the types that kernels use."""

from llvmlite import ir

from dloss.cpu.math import where
from dloss.cpu.target import has_bfloat16, has_float16
from dloss.cpu.values import F16, F32, F64, I8, I16, I32, I64, Value, emit, shaped

STORAGE = {
    "bool": I8, "uint8": I8, "int8": I8, "uint16": I16, "int16": I16, "uint32": I32, "int32": I32,
    "uint64": I64, "int64": I64, "float16": I16, "bfloat16": I16, "float32": F32, "float64": F64,
}  # fmt: skip
_REBIAS = (127 - 15) << 23  # float32's exponent bias less float16's, in the exponent field


class _BFloat(ir.Type):
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


def decode(stored: Value, dtype: str) -> Value:
    """Widen half precision to float32, and integers to int64."""
    if dtype == "bool":  # Any byte but 0 is true: Pillow writes 255.
        return (stored != 0).to(I64)
    if dtype == "bfloat16":
        return (stored.to(I32, signed=False) << 16).view(F32)
    if dtype == "float16":
        return stored.view(F16).to(F32) if has_float16() else _from_float16(stored)
    return stored if stored.is_float else stored.to(I64, signed=dtype.startswith("int"))


def encode(value: Value, dtype: str) -> Value:
    """Round to nearest, ties to even."""
    if dtype == "bfloat16":
        value = value.to(F32)
        if value.lanes and has_bfloat16():
            narrow = emit().fptrunc(value.llvm, shaped(_BFloat(), value.lanes))
            return Value(emit().bitcast(narrow, shaped(I16, value.lanes)))
        bits = value.view(I32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (where(value != value, -1, rounded) >> 16).to(I16)
    if dtype == "float16":
        value = value.to(F32)
        return value.to(F16).view(I16) if has_float16() else _to_float16(value)
    return value.to(STORAGE[dtype])


def _from_float16(stored: Value) -> Value:
    bits = stored.to(I32, signed=False)
    size = bits & 0x7FFF
    normal = (size << 13) + _REBIAS
    subnormal = (size.to(F32) * 2.0**-24).view(I32)
    wide = where(size < 0x400, subnormal, where(size < 0x7C00, normal, normal + _REBIAS))
    return (wide | ((bits >> 15) << 31)).view(F32)


def _to_float16(value: Value) -> Value:
    size = abs(value)
    bits = size.view(I32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view(I32) & 0x7FF  # the last bit of 0.5 is worth 2^-24
    narrow = where(size < 2.0**-14, subnormal, where(size < 65520.0, normal, 0x7C00))
    return (where(size != size, 0x7E00, narrow) | ((value.view(I32) >> 31) << 15)).to(I16)
