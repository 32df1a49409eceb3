"""Stubs for modules that SGLang imports, but does not call for a text model on a CPU.

A .pth file imports this in every Python of the environment, so it must stay light.
"""

import importlib.machinery
import os
import sys
import types

STUBBED = ("torchvision", "sgl_kernel", "sglang.srt.multimodal.exact_gpu_image_preprocess")
# SGLang imports this just after naming its cache folders, which must come before torch is imported.
TRIGGER = "sglang.lang"


def stub_attribute(owner, name):
    """A placeholder is a class, so that annotations can use it."""
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(f"{owner.__name__}.{name}", (), {})


class Placeholder(type):
    __getattr__ = stub_attribute

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"{cls.__name__} is a stub, and was called")


class StubModule(types.ModuleType):
    __getattr__ = stub_attribute


class StubImporter:
    active = False

    def find_spec(self, name, path, target=None):
        if name == TRIGGER and not self.active:
            from transformers.utils import is_torchvision_available

            is_torchvision_available()  # transformers remembers this "no", and so avoids the stub.
            choose_start_method()
            self.active = True
        if self.active and any(name == stub or name.startswith(f"{stub}.") for stub in STUBBED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        """A stub has no code."""


def choose_start_method():
    """SGLang always spawns, for the sake of CUDA, and so imports itself again in each child."""
    if chosen := os.environ.get("RIG_START_METHOD"):
        import multiprocessing

        original = multiprocessing.set_start_method
        multiprocessing.set_start_method = lambda method, force=False: original(chosen, force)


os.environ.setdefault("SGLANG_USE_CPU_ENGINE", "1")
sys.meta_path.insert(0, StubImporter())
