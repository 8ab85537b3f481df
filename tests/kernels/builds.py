"""`make check-kernels`: builds the kernels with gcc and clang, for x86-64 and aarch64, and tests each build.

It runs on x86-64. On Debian it needs clang, lld, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = "SHARDWISE_TEST_BUILDS"
"""The environment variable that makes the tests take their kernels from the builds in a folder."""
COMPILERS = {
    "gcc-x86_64": "gcc",
    "clang-x86_64": "clang",
    "gcc-aarch64": "aarch64-linux-gnu-gcc",
    "clang-aarch64": "clang --target=aarch64-linux-gnu",
}
VARIANTS = {"x86_64": ["avx512", "avx2", "baseline"], "aarch64": ["baseline"]}
BUILDS = [f"{target}-{variant}" for target in COMPILERS for variant in VARIANTS[target.partition("-")[2]]]
_HERE = Path(__file__).parent


def library_of(folder, build):
    target, _, variant = build.rpartition("-")
    return Path(folder, target, "shardwise/kernels", f"_{variant}.abi3.so")


def emulator_of(folder, build):
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", Path(folder, "emulated"), library_of(folder, build)]


def _build(folder, target, compiler):
    """Runs setup.py, so that the flags are those of an installation."""
    settings = {"CC": compiler, "LDSHARED": f"{compiler} -shared"}
    settings["_PYTHON_HOST_PLATFORM"] = f"linux-{target.partition('-')[2]}"
    places = ["--build-lib", folder / target, "--build-temp", folder / target / "objects"]
    command = [sys.executable, "setup.py", "--quiet", "build_ext", *places]
    subprocess.run(command, env=os.environ | settings, cwd=_HERE.parents[1], check=True)
    for build in (each for each in BUILDS if each.startswith(target)):
        if not library_of(folder, build).exists():
            sys.exit(f"{build} does not compile.")
        print(f"{build} compiles.", flush=True)


def main():
    programs = ["qemu-aarch64", *(shlex.split(each)[0] for each in COMPILERS.values())]
    if missing := sorted({each for each in programs if not shutil.which(each)}):
        sys.exit(f"Install {', '.join(missing)}.\n{__doc__.splitlines()[-1]}")
    with tempfile.TemporaryDirectory() as name:
        for target, compiler in COMPILERS.items():
            _build(Path(name), target, compiler)
        subprocess.run([COMPILERS["gcc-aarch64"], _HERE / "emulated.c", "-o", Path(name, "emulated")], check=True)
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "slow or not slow", _HERE, *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | {FOLDER: name}))


if __name__ == "__main__":
    main()
