"""Compiles the CPU kernels. Without a C++ compiler that has OpenMP, the package installs without them."""

import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("msa_core/kernels")
COMMON = "-std=c++17 -O3 -g0 -fopenmp -fno-math-errno -fno-trapping-math -fvisibility=hidden -w"
AVX2 = "-mavx2 -mfma -mf16c -mpopcnt"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512"
BUILDS = {"avx2": AVX2, "avx512": AVX512, "avx512vnni": f"{AVX512} -mavx512vnni"}

extensions = [
    Extension(
        f"msa_core.kernels._{name}",
        sources=sorted(map(str, KERNELS.glob("*.cpp"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=f"{COMMON} {flags}".split(),
        extra_link_args=["-fopenmp"],
        optional=True,
    )
    for name, flags in BUILDS.items()
]
setup(ext_modules=extensions if (platform.system(), platform.machine()) == ("Linux", "x86_64") else [])
