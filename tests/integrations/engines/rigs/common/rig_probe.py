"""Lets a test look into any process of an engine, and cause faults there.

The test writes a call to the file named after the process in `RIG_PROBE`, and sends `SIGNAL`.
What it learns of a model owes nothing to weightwire.
"""

import gc
import hashlib
import json
import os
import signal
import sys
import time
from functools import reduce
from pathlib import Path

SIGNAL = signal.SIGRTMIN + 3
_delays = []


def install():
    if "RIG_PROBE" in os.environ:
        signal.signal(SIGNAL, _answer)
    if name := os.environ.get("RIG_WITHOUT"):
        _delete_on_import(name)


def _answer(*_):
    file = Path(os.environ["RIG_PROBE"], str(os.getpid()))
    function, arguments = json.loads(file.read_text())
    file.write_text(json.dumps([globals()[function](*arguments)]))
    file.rename(file.with_suffix(".answer"))


def _delete_on_import(name):
    """Makes this a release of the engine in which `module:Class.attribute` has gone."""
    from weightwire.integrations.hooks import after_import

    module, _, path = name.partition(":")
    *owners, last = path.split(".")
    after_import(module, lambda: delattr(reduce(getattr, owners, sys.modules[module]), last))


def load_vllm_draft(folder):
    from vllm_rig import drafts

    drafts.load(folder)


def modules():
    return sorted(sys.modules)


def tensors():
    """For each model, the address and the digest of each of its tensors."""
    return [
        {path: [tensor.data_ptr(), _digest(tensor)] for path, tensor in _tensors_of(model)}
        for model in _models()
    ]


def spoil():
    """What a sleep that discards the weights does on a GPU. On a CPU the engines skip it."""
    for model in _models():
        for parameter in model.parameters():
            parameter.data.fill_(3)


def slow_down(seconds):
    """Each step takes that much longer, until the next call."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    def delay(module, _):
        if "VocabParallelEmbedding" in type(module).__name__:
            time.sleep(seconds)

    while _delays:
        _delays.pop().remove()
    if seconds:
        _delays.append(register_module_forward_pre_hook(delay))


def fail_after(layers):
    """`--quantization permuted` fails once, after it has post-processed that many more layers."""
    import rig_quantization

    rig_quantization.Permuted.layers_until_fault = layers


def die_while_sending():
    """In the middle of the next tensors that this process serves over TCP."""
    from weightwire.transport.tcp import TcpTransport

    def send_part(transport, channel, data, window, send=TcpTransport.send):
        window.runs = window.runs[: len(window.runs) // 2 + 1].copy()
        window.runs[-1, 1] //= 2
        send(transport, channel, data, window)
        os.kill(os.getpid(), signal.SIGKILL)

    TcpTransport.send = send_part


def _models():
    from torch.nn import Module

    gc.unfreeze()  # The engines hide what they made at the start from the collector.
    found = [each for each in gc.get_objects() if issubclass(type(each), Module)]
    return [each for each in found if type(each).__name__.endswith("ForCausalLM")]


def _tensors_of(model):
    for path, module in model.named_modules():
        yield from _tensors_in(path, vars(module))
        method = getattr(module, "quant_method", None)
        yield from _tensors_in(f"{path}.quant_method", getattr(method, "__dict__", {}))


def _tensors_in(path, value):
    from torch import Tensor

    if isinstance(value, Tensor):
        if not value.is_meta and "kv_cache" not in path:
            yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_in(f"{path}.{key}", item)


def _digest(tensor):
    import torch

    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return hashlib.sha256(copy.flatten().view(torch.uint8).numpy()).hexdigest()
