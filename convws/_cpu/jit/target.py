"""The CPU that kernels are compiled for: this one, unless Numba's variables name another."""

import contextlib
import os
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(self.triple)
        relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
        return target.create_target_machine(
            self.cpu, self.features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
        )


def _host_features() -> str:
    with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
        features = llvm.get_host_cpu_features()
        if os.environ.get("NUMBA_ENABLE_AVX") == "0":
            features.update((name, False) for name in features if name.startswith("avx"))
        return str(features.flatten())
    return ""


def detect() -> Target:
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    own = "" if cpu.lower() == "generic" else _host_features()
    return Target(llvm.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", own))


current = detect()
