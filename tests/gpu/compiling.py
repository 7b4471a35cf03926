"""Compile the kernels that a call would launch, for a GPU that need not be there.

Triton cannot both interpret and compile in one process, so `compiled` starts another.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest


def compiled(module, capability, cache, *names):
    """Run these of the module's `CALLS`, or all, on meta tensors. Give each one's kernels."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", __spec__.name, module, str(capability), *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        pytest.fail(done.stderr[-6000:], pytrace=False)
    return json.loads(done.stdout, object_hook=lambda fields: SimpleNamespace(**fields)).__dict__


def _describe(kernel):
    import triton

    path = kernel.metadata_group[f"{kernel.name}.cubin"]
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": f"{kernel.src.fn.__module__}.{kernel.name}",
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "ptx": kernel.asm["ptx"],
        "cubin": path,
    }


def _main(module, capability, *names):
    import torch
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    import dloss
    import dloss.gpu.launch

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        )
    )
    run, kernels, found = JITFunction.run, [], {}

    def compile_only(self, *args, **kwargs):
        kernels.append(run(self, *args, **kwargs | {"warmup": True}))

    JITFunction.run = compile_only
    dloss.gpu.launch.on_device = lambda device: torch.device("meta")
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
