"""One of the two processes of `on_cuda.py`. Each holds the model on the GPU and on the host."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import weightwire as ww
from weightwire.cli.bench.models import shapes_of


class End:
    """At step `n`, a word of the model is its seeded first value plus `n`."""

    def build(self, server, shape, nbytes, buffer_bytes):
        self._server, self._buffer_bytes = server, buffer_bytes
        self._clients, self._holdings = {}, []
        shapes = shapes_of(shape, nbytes)
        self._models = {
            place: {
                name: torch.empty(size, dtype=torch.bfloat16, device=place)
                for name, size in shapes.items()
            }
            for place in ("cuda", "cpu")
        }
        self._words = {
            place: [tensor.view(torch.int16).view(-1) for tensor in model.values()]
            for place, model in self._models.items()
        }
        counts = [len(words) for words in self._words["cuda"]]
        torch.manual_seed(0)
        self._first = torch.randint(
            -(2**15), 2**15, (sum(counts),), dtype=torch.int16, device="cuda"
        )
        self._flat = {
            "cuda": torch.empty_like(self._first),
            "cpu": torch.empty_like(self._first, device="cpu", pin_memory=True),
        }
        self._parts = {place: flat.split(counts) for place, flat in self._flat.items()}
        return {
            "nbytes": self._first.nbytes,
            "tensors": len(shapes),
            "gpu": torch.cuda.get_device_name(),
        }

    def set_step(self, place, step):
        self._flat[place].copy_(self._first + step)
        torch._foreach_copy_(self._words[place], self._parts[place])
        torch.cuda.synchronize()

    def compare(self, place, step):
        torch.cat(self._words[place], out=self._flat[place])
        if not torch.equal(self._flat[place].cuda(), self._first + step):
            raise ww.TransferFailed("The benchmark received wrong bytes: please report this")

    def save(self, folder):
        self.set_step("cpu", 0)
        self._file = Path(folder, "model.safetensors")
        save_file(self._models["cpu"], self._file)

    def release(self):
        while self._holdings:
            self._holdings.pop().release()

    def publish(self, place, step):
        client = self._client("auto")
        return self._verb(lambda: client.publish(place, str(step), self._models[place]))

    def pull(self, transport, source, place, step):
        client = self._client(transport)
        return self._move(lambda: client.pull(source, str(step), self._models[place]), transport)

    def snapshot(self, staging, step):
        """It is then pulled back into the model, to be compared."""
        client, model = self._client("auto", staging), self._models["cuda"]
        self.set_step("cuda", step)
        result = self._verb(lambda: client.publish(f"to {staging}", str(step), model, copy=True))
        self.set_step("cuda", -1)
        client.pull(f"to {staging}", str(step), model, serve=False)
        self.release()
        return result

    def apply(self, staging, step):
        client = self._client("auto", staging)
        with client.pull("cuda", str(step), self._models["cuda"], staged=True) as holding:
            return _measured(holding.apply)

    def load(self):
        client = self._client("auto")
        return self._move(lambda: client.load(self._file.parent, self._models["cuda"]), "storage")

    def load_with_safetensors(self):
        def load():
            for name, tensor in load_file(self._file).items():
                self._models["cuda"][name].copy_(tensor)

        return _measured(load)

    def copy_on_device(self, step):
        def copy():
            for words, part in zip(self._words["cuda"], self._parts["cuda"], strict=True):
                words.copy_(part)

        self._flat["cuda"].copy_(self._first + step)
        return _measured(copy)

    def copy_pinned(self, source, place, step):
        """The whole model as one run of bytes, which is the most that the bus can do."""
        self._flat[source].copy_(self._first + step)
        self._flat[place].zero_()
        result = _measured(lambda: self._flat[place].copy_(self._flat[source]))
        torch._foreach_copy_(self._words[place], self._parts[place])
        return result

    def device_bytes(self):
        """What is in use on the whole GPU, and how much of that torch has for this process."""
        free, total = torch.cuda.mem_get_info()
        return total - free, torch.cuda.memory_reserved()

    def _client(self, transport, staging="cpu"):
        if (transport, staging) not in self._clients:
            self._clients[transport, staging] = ww.connect(
                self._server,
                host="127.0.0.1",
                transport=transport,
                buffer_bytes=self._buffer_bytes,
                staging_device=staging,
            )
        return self._clients[transport, staging]

    def _verb(self, verb):
        result = _measured(lambda: self._holdings.append(verb()))
        return result | {"stages": dict(self._holdings[-1].report.stages)}

    def _move(self, verb, transport):
        result = self._verb(verb)
        report = self._holdings[-1].report
        if report.wire_bytes != self._first.nbytes or report.sources[0].transport != transport:
            raise ww.TransferFailed(f"The model did not all move over {transport}: {report}")
        self.release()
        return result


def _measured(action):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    allocated, began = torch.cuda.memory_allocated(), time.perf_counter()
    action()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "extra_bytes": torch.cuda.max_memory_allocated() - allocated}
