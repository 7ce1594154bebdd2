"""`build.py SITE OUT`: builds in OUT every NVIDIA library that the torch and CuPy in SITE need."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
LIBRARY = "libcudastub.so"
NVIDIA_LIBRARY = re.compile(r"lib(cu|nv|nccl)")
NVIDIA_SYMBOL = re.compile(r"cu[A-Zdbfsrp]|nccl|nv|__cuda")


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def torchs_imports(site):
    """The NVIDIA libraries that torch links to, the symbols that it takes from them, and those symbols' versions."""
    own, libraries, symbols, versions = list(site.glob("torch/lib/*.so*")), set(), set(), set()
    for path in own:
        libraries.update(filter(NVIDIA_LIBRARY.match, re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", path))))
        for name, version in re.findall(r" U (\w+)@*(.*)", run("nm", "-D", "-u", path)):
            if not re.match("GLIBC|CXXABI|GCC_|GOMP|OMP_", version) if version else NVIDIA_SYMBOL.match(name):
                symbols.add(name)
                versions.add(version)
    return libraries - {path.name for path in own}, symbols, versions - {""}


def cupys_runtime(site):
    """The offset of each function of the CUDA runtime that is linked into CuPy."""
    (module,) = site.glob("cupy_backends/cuda/api/runtime.*.so")
    return {name: offset for offset, name in re.findall(r"(\w+) t (cuda\w+)$", run("nm", module), re.MULTILINE)}


def build(site, out):
    out.mkdir(exist_ok=True)
    libraries, symbols, versions = torchs_imports(site)
    in_cupy = cupys_runtime(site)
    in_driver = re.findall(r"CUDAAPI (cu\w+)\(", (site / "include/cuda.h").read_text())
    (out / "cupy_runtime.txt").write_text("".join(f"{name} {offset}\n" for name, offset in in_cupy.items()))
    shutil.copy(HERE / "sitecustomize.py", out)

    # Every call gets a weak definition that ends the process, and the sources replace those that they know.
    calls = sorted({*symbols, *in_cupy, *in_driver})
    bodies = "".join(f'__attribute__((weak)) void {name}(void) {{ stubMissing("{name}"); }}\n' for name in calls)
    (out / "missing.c").write_text(f"void stubMissing(const char*);\n{bodies}")
    run("gcc", "-fPIC", "-c", out / "missing.c", "-o", out / "missing.o")
    flags = ["-std=c++17", "-Wall", "-Werror", "-shared", "-fPIC", "-pthread", "-isystem", site / "include"]
    run("g++", *flags, *HERE.glob("*.cpp"), out / "missing.o", "-o", out / LIBRARY, f"-Wl,-soname,{LIBRARY}", "-ldl")

    # The libraries with NVIDIA's names are empty. They carry the version names, and load the one above.
    (out / "versions.map").write_text("".join(f"{version} {{}};\n" for version in versions))
    for name in {*libraries, "libcuda.so.1"}:
        linking = f"-Wl,-soname,{name},--version-script={out}/versions.map,--no-as-needed"
        run("gcc", "-shared", "-x", "c", "/dev/null", "-o", out / name, linking, f"-L{out}", f"-l:{LIBRARY}")


if __name__ == "__main__":
    build(*map(Path, sys.argv[1:]))
