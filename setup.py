"""Builds the optional CPU kernels, once for each instruction set. All else is in pyproject.toml."""

import copy
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS = Path("src/shardwise/kernels/csrc")
VARIANTS = {"baseline": []}
if sysconfig.get_platform().endswith(("x86_64", "amd64")):  # the target's, in a cross build
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mf16c"]


class BuildVariants(build_ext):
    def build_extensions(self):
        self.parallel = True
        super().build_extensions()

    def build_extension(self, ext):
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))  # the variants compile the same files
        build_ext.build_extension(own, ext)


def variant(name, flags):
    return Extension(
        f"shardwise.kernels._{name}",
        sources=sorted(map(str, KERNELS.glob("*.c"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        extra_compile_args=["-O2", "-g0", "-ffp-contract=fast", "-Wno-psabi", *flags],
        libraries=["m"],
        optional=True,  # pip hides the warning for a failed build, so kernels/library.py gives one of its own
        py_limited_api=True,  # they use no Python API at all; this gives one file name for all versions
    )


setup(
    ext_modules=[] if sys.platform == "win32" else [variant(*item) for item in VARIANTS.items()],
    cmdclass={"build_ext": BuildVariants},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
