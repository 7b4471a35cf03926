"""Compile the kernels that a call would launch, for a GPU that need not be there.

Triton cannot both interpret and compile in one process, so `compiled` starts another.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import dloss


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def fixed(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def labels(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype)


def compiled(module, target, cache, *names):
    """Run these of the module's `CALLS`, or all, on meta tensors. Give each one's kernels.

    `target` is an NVIDIA compute capability such as 90, or an AMD processor such as "gfx942".
    """
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", __spec__.name, module, str(target), *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr[-6000:], pytrace=False)
    return json.loads(done.stdout, object_hook=lambda fields: SimpleNamespace(**fields)).__dict__


def _describe(kernel):
    import triton

    name = f"{kernel.src.fn.__module__}.{kernel.name}"
    if gcn := kernel.asm.get("amdgcn"):
        spilled = re.search(r"\.private_segment_fixed_size:\s+(\d+)", gcn)[1]
        return {"name": name, "spilled": int(spilled), "gcn": gcn}
    path = kernel.metadata_group[f"{kernel.name}.cubin"]
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": name,
        "registers": int(usage["REG"]),
        # ptxas may spill a few words by choice, to fit one more block on a multiprocessor.
        "spilled": max(0, int(usage["STACK"]) + int(usage["LOCAL"]) - 32),
        "ptx": kernel.asm["ptx"],
    }


def replace_launches(target, instead):
    """From now on, compile each kernel that is launched for `instead(kernel, grid, arguments)`."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    import dloss.gpu.recording

    fields = ("cuda", int(target), 32) if str(target).isdecimal() else ("hip", target, 64)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*fields),
        )
    )
    run = JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        again = {grid: lambda *arguments: instead(kernel, grid, arguments)}
        again[grid](*arguments)
        return again

    JITFunction.run = compile_only
    dloss.gpu.recording.on_device = nullcontext


def _main(module, target, *names):
    kernels, found = [], {}
    replace_launches(target, lambda kernel, *_: kernels.append(kernel))
    for name, call in importlib.import_module(module).CALLS.items():
        if not names or name in names:
            with dloss.backend("triton"), torch.device("meta"):
                value = call()
                value.backward(torch.empty_like(value))
            found[name] = [_describe(kernel) for kernel in dict.fromkeys(kernels)]
            kernels.clear()
    print(json.dumps(found))


if __name__ == "__main__":
    _main(*sys.argv[1:])
