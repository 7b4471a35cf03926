"""The processor that kernels are compiled for: the host, unless Numba's variables say otherwise."""

import functools
import os

import llvmlite.binding as llvm


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system. The name then implies them.
        return ""


@functools.cache
def processor() -> tuple[str, str, str]:
    """LLVM's triple, CPU name and feature list."""
    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    default = "" if name == "generic" else _host_features()
    return llvm.get_process_triple(), name, os.environ.get("NUMBA_CPU_FEATURES", default)


def is_x86() -> bool:
    return processor()[0].startswith("x86_64")


def _has(x86_feature: str) -> bool:
    """For features that every 64-bit Arm has."""
    triple, _, features = processor()
    return f"+{x86_feature}" in features.split(",") or triple.startswith(("aarch64", "arm64"))


def has_float16() -> bool:
    """Whether the processor converts float16 itself."""
    return _has("f16c")


def has_bfloat16() -> bool:
    """Whether the processor rounds to bfloat16 itself."""
    return "+avx512bf16" in processor()[2].split(",")


def multiplies_bfloat16() -> bool:
    """Whether its vectors do so faster than float32. Intel's are slower, and have AMX instead."""
    return has_bfloat16() and processor()[1].startswith("znver")


def prefers_own_bfloat16() -> bool:
    """Whether dloss's matmul is the faster in bfloat16. Libraries have Intel's AMX, and Arm's."""
    return multiplies_bfloat16() or (is_x86() and not has_bfloat16())


def has_avx512() -> bool:
    return "+avx512f" in processor()[2].split(",")


def has_fma() -> bool:
    return _has("fma")


def fetches_before_storing() -> bool:
    """Whether it pays to prefetch a line that is then overwritten. On AMD's Zen it is slower."""
    return not processor()[1].startswith("znver")


def interleaves() -> bool:
    """Whether a vector's parts must be made to take turns. With sixteen registers LLVM would finish
    one before it starts the next, and the processor would wait on each step of an exp."""
    return is_x86() and not has_avx512()


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, codemodel="jitdefault", jit=True)


def object_code(module: llvm.ModuleRef) -> bytes:
    if not interleaves():
        return machine().emit_object(module)
    llvm.set_option("dloss", "-enable-misched=false")  # LLVM has this switch only for the process.
    try:
        return machine().emit_object(module)
    finally:
        llvm.set_option("dloss", "-enable-misched=true")
