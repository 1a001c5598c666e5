"""Compiles the CPU kernels. Without a C++ compiler that has OpenMP, the package installs without them."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("msa_core/kernels")
COMMON = "-std=c++17 -O3 -g0 -fno-math-errno -fno-trapping-math -fno-strict-aliasing -fvisibility=hidden -w"
AVX2 = "-mavx2 -mfma -mf16c -mpopcnt"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
X86 = {"avx2": AVX2, "avx512": AVX512, "avx512vnni": f"{AVX512} -mavx512vnni"}
ARM = {"neon": "-march=armv8.2-a+dotprod"}
BUILDS = {("Linux", "x86_64"): X86, ("Linux", "aarch64"): ARM, ("Darwin", "arm64"): ARM}


def extension(name: str, flags: str) -> Extension:
    # Apple's compiler has no OpenMP library. There the kernels find torch's when they are loaded.
    on_macos = platform.system() == "Darwin"
    return Extension(
        f"msa_core.kernels._{name}",
        sources=sorted(map(str, KERNELS.glob("*.cpp"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=f"{COMMON} {flags} {'-arch arm64 -Xclang' * on_macos} -fopenmp".split(),
        extra_link_args=["-arch", "arm64", "-undefined", "dynamic_lookup"] if on_macos else ["-fopenmp"],
        optional=True,
    )


if __name__ == "__main__":
    builds = BUILDS.get((platform.system(), platform.machine()), {})
    setup(ext_modules=[extension(name, flags) for name, flags in builds.items()])
