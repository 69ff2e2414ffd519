"""Run Python against the test double in double.cpp, which poses as CUDA and NCCL on a CPU.

python tests/cuda/double.py ARGUMENTS

It needs g++ and a CUDA 13 build of torch. Torch then takes its real CUDA code paths, but kernels do
nothing: the double shows errors, collectives, streams and host syncs, and neither values nor speed.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE = Path(__file__).with_name("double.cpp")
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = PACKAGES / "nvidia/cu13/include"
HARMLESS = re.compile(r"(nccl|cudnn)Get(Version|ErrorString|LastError\w*|Property|CudartVersion)")
MISSING_HEADER = """
#define __host__
#define __device__
#define __device_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
"""


def calls_that_need_only_succeed():
    libraries = [
        PACKAGES / f"torch/lib/lib{n}.so" for n in ("torch_cuda", "c10_cuda", "torch_python")
    ]
    imported = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    names = set(re.findall(r" U ((?:_*cuda|nccl|cublas|cudnn)[A-Z]\w+)", imported))
    names |= set(re.findall(r"\b(cu[A-Z]\w+)", (HEADERS / "cuda.h").read_text()))
    names -= set(re.findall(r"\w+", SOURCE.read_text()))
    return sorted(name for name in names if not HARMLESS.fullmatch(name))


def build(library):
    folder = library.parent
    (folder / "crt").mkdir(parents=True, exist_ok=True)
    (folder / "crt/host_defines.h").write_text(MISSING_HEADER)
    rest = folder / "rest.cpp"
    rest.write_text(
        "".join(f'extern "C" int {n}() {{ return 0; }}\n' for n in calls_that_need_only_succeed())
    )
    flags = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    includes = [f"-I{folder}", f"-I{HEADERS}"]
    subprocess.run(["g++", *flags, *includes, SOURCE, rest, "-o", library], check=True)
    (folder / "libnvidia-ml.so.1").unlink(missing_ok=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library.name)


def main():
    folder = Path(sys.prefix) / "cuda-double"
    library = folder / "libcuda.so.1"
    if not library.exists() or library.stat().st_mtime < SOURCE.stat().st_mtime:
        build(library)
    variables = {
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": folder,
        "TRITON_LIBCUDA_PATH": folder,
        "TRITON_CACHE_DIR": folder / "triton",  # So that no timing of the double reaches a GPU.
        "TORCHINDUCTOR_CACHE_DIR": folder / "inductor",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
