"""`make check-kernels`: builds the kernels with gcc and clang, for x86-64 and aarch64, and tests each build.

It also runs the AVX2 code and, through emulation on any processor, the AVX-512 code under AddressSanitizer.
It runs on x86-64. Debian's packages: clang, lld, qemu-user, gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, libsimde-dev.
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
PLAIN = [f"{target}-{variant}" for target in COMPILERS for variant in VARIANTS[target.partition("-")[2]]]
_HERE = Path(__file__).parent
SANITISED = {"sanitised-avx2": [], "sanitised-emulated-avx512": ["-include", _HERE / "avx512_emulated.h"]}
BUILDS = list(SANITISED) if "libasan" in os.environ.get("LD_PRELOAD", "") else PLAIN
"""Those that this process tests. The sanitiser is loaded ahead of Python, so its builds have a run of their own."""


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
    for build in (each for each in PLAIN if each.startswith(target)):
        if not library_of(folder, build).exists():
            sys.exit(f"{build} does not compile.")
        print(f"{build} compiles.", flush=True)


def _build_sanitised(folder, build):
    library = library_of(folder, build)
    library.parent.mkdir(parents=True)
    flags = ["-O1", "-g1", "-fsanitize=address", "-ffp-contract=fast", "-Wno-psabi", "-mavx2", "-mfma", "-mf16c"]
    sources = (_HERE.parents[1] / "src/shardwise/kernels/csrc").glob("*.c")
    subprocess.run(["gcc", "-shared", "-fPIC", *flags, *SANITISED[build], *sources, "-lm", "-o", library], check=True)
    print(f"{build} compiles.", flush=True)


def _sanitiser():
    """It also needs the C++ library at its start, or the first of torch's exceptions stops it."""
    paths = [subprocess.getoutput(f"gcc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    return {"LD_PRELOAD": " ".join(paths), "ASAN_OPTIONS": "detect_leaks=0"}


def main():
    programs = ["qemu-aarch64", *(shlex.split(each)[0] for each in COMPILERS.values())]
    if missing := sorted({each for each in programs if not shutil.which(each)}):
        sys.exit(f"Install {', '.join(missing)}.\n{__doc__.splitlines()[-1]}")
    with tempfile.TemporaryDirectory() as name:
        for target, compiler in COMPILERS.items():
            _build(Path(name), target, compiler)
        subprocess.run([COMPILERS["gcc-aarch64"], _HERE / "emulated.c", "-o", Path(name, "emulated")], check=True)
        for build in SANITISED:
            _build_sanitised(Path(name), build)
        command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "slow or not slow", _HERE, *sys.argv[1:]]
        settings = os.environ | {FOLDER: name}
        # pytest would otherwise swallow the sanitiser's report. Only tests that take a build say anything about it.
        sanitised = [*command, "--capture=sys", "-k", "sanitised"]
        sys.exit(subprocess.call(command, env=settings) or subprocess.call(sanitised, env=settings | _sanitiser()))


if __name__ == "__main__":
    main()
