"""The real compilers, each replica in a process of its own that starts with empty folders."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from weightwire.cli.worker import Worker

ROOT = Path(__file__).parents[3]
WITH_KERNEL_TOOLS = ROOT / ".venv-sglang/bin"

CHILD = '''
import weightwire as ww
from weightwire.integrations.compile_caches import CompileCaches


class Replica:
    def run(self, server, model, name):
        self.caches = CompileCaches(ww.connect(server, compile_caches=name), model)
        self.caches.install()
        result = getattr(self, name)()
        self.caches.publish()
        return result, self.caches.report()

    def torch(self):
        import torch

        def function(x):
            return (x @ x.T).softmax(-1) * 3

        x = torch.arange(64.0).reshape(8, 8) / 64
        torch.testing.assert_close(torch.compile(function)(x), function(x))

    def triton(self):
        """Compiles for a GPU that need not be there."""
        import triton
        from triton.backends.compiler import GPUTarget
        from kernels import double

        hits = []
        triton.knobs.compilation.listener = lambda cache_hit, **more: hits.append(cache_hit)
        source = triton.compiler.ASTSource(double, {"x": "*fp32"})
        kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
        return hits, kernel.asm["cubin"].hex()

    def tvm_ffi(self):
        import tvm_ffi.cpp

        source = "int twice(int x) { return 2 * x; }"
        return tvm_ffi.cpp.load_inline("twice", cpp_sources=source, functions="twice").twice(21)
'''
KERNELS = """
import triton
import triton.language as tl


@triton.jit
def double(x):
    at = x + tl.arange(0, 32)
    tl.store(at, tl.load(at) * 2)
"""


def folders_of_host(home):
    """Variables that give a process no cache but those below `home`."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    folders = {
        "TMPDIR": "tmp",
        "TORCHINDUCTOR_CACHE_DIR": "inductor",
        "TRITON_CACHE_DIR": "triton",
        "TVM_FFI_CACHE_DIR": "tvm-ffi",
        "WEIGHTWIRE_CACHE_DIR": "weightwire",
    }
    return {variable: str(home / name) for variable, name in folders.items()}


@pytest.fixture
def replica(server, model, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    (tmp_path / "kernels.py").write_text(KERNELS)
    with ExitStack() as workers:

        def replica(name, host, **variables):
            env = folders_of_host(tmp_path / host) | variables
            env["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"
            python = {} if name == "torch" else {"python": str(WITH_KERNEL_TOOLS / "python")}
            worker = workers.enter_context(Worker("child:Replica", env=env, **python))
            result, report = worker.call("run", server, model, name)
            assert report["notes"] == []
            return result, report | report["caches"][name]

        yield replica


def test_inductor_hits_at_another_path_and_builds_nothing(replica):
    _, cold = replica("torch", "a")
    assert (cold["hits"], cold["misses"], cold["received"]) == (0, 1, 0)
    _, warm = replica("torch", "b")
    assert (warm["hits"], warm["misses"], warm["compiled"], warm["published"]) == (1, 0, 0, 0)
    assert warm["installed"] == cold["published"]


def test_triton_hits_where_the_first_replicas_path_does_not_exist(replica, tmp_path):
    (hits, cubin), _ = replica("triton", "a")
    assert hits == [False]
    shutil.rmtree(tmp_path / "a/triton")
    result, warm = replica("triton", "b")
    assert (result, warm["compiled"]) == ([[True], cubin], 0)


def test_ninja_finds_a_tvm_ffi_module_up_to_date(replica, tmp_path):
    path = f"{WITH_KERNEL_TOOLS}{os.pathsep}{os.environ['PATH']}"
    variables = {"TVM_FFI_CACHE_DIR": str(tmp_path / "same"), "PATH": path}
    result, cold = replica("tvm_ffi", "a", **variables)
    assert result == 42
    shutil.rmtree(tmp_path / "same")
    result, warm = replica("tvm_ffi", "b", **variables)
    assert (result, warm["installed"], warm["compiled"]) == (42, cold["published"], 0)
