"""Compiles the stand-in, once for each state of its sources and each version of torch.

Nothing here imports torch, since the stand-in has to be loaded before it.
"""

import functools
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from filelock import FileLock

_SOURCES = Path(__file__).parent
_CACHE = Path.home() / ".cache" / "ranktrack-tests" / "gpu"
_TORCH = Path(importlib.util.find_spec("torch").origin).parent
_CUDA_HEADERS = _TORCH.parent / "nvidia" / "cu13" / "include"
_NCCL_HEADER = _TORCH.parent / "nvidia" / "nccl" / "include" / "nccl.h"
# CUDA's headers include some of its compiler's, which of torch's dependencies only Triton brings.
_COMPILER_HEADERS = _TORCH.parent / "triton" / "backends" / "nvidia" / "include" / "crt"

_RUNTIME = ("device.cpp", "streams.cpp", "memory.cpp", "launches.cpp", "communicator.cpp", "nccl.cpp")
# Without this list, the library's copies of the standard templates would replace torch's own.
_EXPORTS = "{ global: cu*; __cuda*; nccl*; gpu_*; _ZN3gpu*; local: *; };"
_IGNORED = re.compile(
    "cublas.*|cuda(FuncSetAttribute|Graph(Exec)?Destroy|StreamDestroy|Profiler.*|.*UserObject.*)"
    "|ncclComm(Register|Deregister)|cuLogs.*"
)
"""These functions succeed and do nothing. Any other that the sources lack fails, and says so."""
_LEFT_REAL = ("cudaGetErrorName", "cudaGetErrorString")
"""The real runtime answers these without a driver."""


def what_is_missing():
    """Says what this machine lacks to build the stand-in, or returns None."""
    if sys.platform != "linux":
        return "the GPU stand-in needs Linux"
    if not shutil.which("g++"):
        return "the GPU stand-in needs a compiler: apt-get install g++"
    if not all(path.exists() for path in (_CUDA_HEADERS, _NCCL_HEADER, _COMPILER_HEADERS)):
        return "the GPU stand-in needs torch's wheel for CUDA 13: pip install --upgrade torch"
    return None


@functools.cache
def built():
    """Returns the folder that holds the libraries. Of processes that ask at once, one compiles them."""
    digest = hashlib.sha256((_TORCH / "version.py").read_bytes())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h"), Path(__file__)]):
        digest.update(source.read_bytes())
    folder = _CACHE / digest.hexdigest()[:16]
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(_CACHE / "lock"), tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
            if not folder.exists():
                _compile(Path(scratch)).rename(folder)
    return folder


def _compile(scratch):
    """Compiles the three libraries side by side, and returns their folder."""
    output = scratch / "output"
    output.mkdir()
    (scratch / "crt").symlink_to(_COMPILER_HEADERS)
    (scratch / "exports").write_text(_EXPORTS)
    # As one unit, the sources share the time that the standard headers take.
    (scratch / "runtime.cpp").write_text("".join(f'#include "{_SOURCES / name}"\n' for name in _RUNTIME))
    (scratch / "rest.cpp").write_text(_other_functions())
    nccl_version = re.search(r"#define NCCL_VERSION_CODE (\d+)", _NCCL_HEADER.read_text())[1]
    arguments = {
        "operators.so": [
            _SOURCES / "operators.cpp",
            "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
            f"-L{_TORCH / 'lib'}",
            "-ltorch_cpu",
            "-lc10",
            "-lc10_cuda",
        ],
        "libcuda.so.1": [
            "-O1",
            "runtime.cpp",
            "rest.cpp",
            f"-DNCCL_VERSION_CODE={nccl_version}",
            "-Wl,--version-script=exports",
        ],
        "libnvidia-ml.so.1": [_SOURCES / "nvml.cpp"],
    }

    def compile_library(name):
        headers = [f"-isystem{folder}" for folder in (scratch, _CUDA_HEADERS, _TORCH / "include")]
        flags = ["-std=c++20", "-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", *headers]
        subprocess.run(["g++", *flags, *arguments[name], "-o", output / name], cwd=scratch, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_library, arguments))
    return output


def _other_functions():
    """Returns a weak definition of each function that torch imports, so that none reaches a real library."""
    parts = ("c10_cuda", "torch_cuda", "torch_cuda_linalg", "torch_python")
    libraries = [_TORCH / "lib" / f"lib{part}.so" for part in parts]
    symbols = subprocess.run(["nm", "-D", "-u", *libraries], capture_output=True, text=True, check=True)
    names = set(re.findall(r" U ((?:cuda|nccl|cublas|cufft|cusolver|cusparse)[A-Z]\w*)", symbols.stdout))
    # The driver's functions are looked up by name.
    names.update(name.decode() for name in re.findall(rb"\0(cu[A-Z]\w+)(?=\0)", libraries[0].read_bytes()))
    lines = ['extern "C" int gpu_ignored(const char*), gpu_unsupported(const char*);']
    for name in sorted(names.difference(_LEFT_REAL)):
        handler = "gpu_ignored" if _IGNORED.fullmatch(name) else "gpu_unsupported"
        lines.append(f'extern "C" __attribute__((weak)) int {name}() {{ return {handler}(__func__); }}')
    return "\n".join(lines)
