"""Each engine's page, followed block by block. Only the flags that a small CPU needs are added."""

import itertools
import os
import re
import shlex
import subprocess
from contextlib import ExitStack

from tests.integrations.engines.support import download, servers
from tests.integrations.engines.support.sites import loads, offering, status

PORTS = {"vllm": 8000, "sglang": 30000}


def blocks(kind):
    page = (servers.ROOT / "docs" / f"{kind}.md").read_text()
    return re.findall(r"```(?:sh|python)\n(.*?)```", page, re.DOTALL)


def started(kind, block):
    words, variables = shlex.split(block.replace("\\\n", "")), {"VLLM_SERVER_DEV_MODE": None}
    while "=" in words[0]:
        variables.update([words.pop(0).split("=")])
    flags = dict(itertools.pairwise(words))

    class AsWritten(servers.ENGINES[kind]):
        api_key = flags.get("--admin-api-key")

        def _command(self, prefix_cache):
            self.port = int(flags.get("--port", PORTS[kind]))
            self.url = f"http://127.0.0.1:{self.port}"
            needed = super()._command(prefix_cache)
            needed = needed[needed.index(self.model) + 1 :]
            if "--admin-api-key" in needed:
                del needed[(at := needed.index("--admin-api-key")) : at + 2]
            return [self.venv / "bin" / words[0], *words[1:], *needed]

    return AsWritten(download.SMOLLM2, tokenizer=True, env=variables)


def test_the_page_works_as_it_is_written(kind):
    coordinator, first, second, updatable, trainer, at_version = blocks(kind)
    programs = servers.ROOT / f".venv-{kind}" / "bin"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with ExitStack() as stack:
        program, *arguments = coordinator.split()
        serving = stack.enter_context(subprocess.Popen([programs / program, *arguments]))
        stack.callback(serving.terminate)

        one = started(kind, first).ready()
        answer = one.complete("The capital of France is")
        assert "Paris" in answer
        two = started(kind, second).ready()
        assert two.complete("The capital of France is") == answer
        assert re.search(r"weightwire: rank .* from \S+ at 127\.0\.0\.1:\d+ \(local", two.log)
        one.kill()
        two.kill()

        engine = started(kind, updatable).ready()
        run = [programs / "python", "-c", trainer]
        printed = subprocess.run(run, env=environment, stdout=subprocess.PIPE, text=True).stdout
        assert printed.endswith("is serving at version 'step-1' of 'policy'\n")
        assert status(offering(engine)).version == "step-1"
        assert loads(engine)[0]["wire_bytes"] > 200e6
        newcomer = started(kind, at_version).ready()
        assert "loaded version 'step-1' of 'policy'" in newcomer.log
        assert newcomer.complete("The capital of France is") == answer
