"""Builds every Triton kernel that a recipe launches for sm_90, and prints what each one uses."""

import json
import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from model.kernels import triton as our_kernels
from model.kernels.autotune import Workloads, gpu_candidates
from model.recipes import CONFIG_FOLDER, load_config
from model.world import World


class Builder:
    def __init__(self, kernel):
        self.kernel = triton.jit(kernel)

    def __getitem__(self, grid):
        return self.build

    def build(self, *arguments, **constants):
        if "UPCAST" in constants:
            constants |= {"UPCAST": False, "PROGRAMS": 132}
        built = self.kernel.warmup(*arguments, grid=(1,), **constants)
        with NamedTemporaryFile(suffix=".cubin") as file:
            file.write(built.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        spilled = sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage)))
        facts = {
            "spilled": spilled,
            "shared": built.metadata.shared,
            "arch": built.metadata.target.arch,
        }
        facts |= {"name": built.name, "tensor_cores": "wgmma" in built.asm["ptx"]}
        print(json.dumps(facts | {"reported": "STACK:" in usage}))


if __name__ == "__main__":
    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(h100)
    our_kernels.jitted = lambda f: triton.jit(f) if f is our_kernels.tile_product else Builder(f)
    world = World(torch.device("cpu"))
    for name in sys.argv[1:]:
        config = load_config(CONFIG_FOLDER / f"{name}.toml", {})
        workloads = Workloads(config, world, torch.bfloat16, (2, 256))
        for op, candidates in gpu_candidates(config, {(9, 0)}).items():
            if "attention" not in op:
                for kernel in candidates.values():
                    getattr(workloads, op)().bind(kernel, 0, compiled=False)()
