"""The real engines, started as a user would and driven over HTTP."""

import http.client
import json
import os
import random
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from tests.integrations.engines.rigs.common import rig_probe
from tests.integrations.engines.support.models import NEW_TOKENS, PROMPTS
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[4]
CONTEXT = 256

ENVIRONMENT = {
    # Without these, the engines choose an address by asking for a route to a public host.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    # The engine must find weightwire as it is installed.
    "PYTHONPATH": None,
    "PYTHONUNBUFFERED": "1",
    # The rest shortens a start. With "spawn", as on a GPU, each process imports the engine anew.
    "RIG_START_METHOD": "fork",
    "PYTHONDONTWRITEBYTECODE": None,
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}

started = []  # For conftest.py, which stops them and shows their logs.


def require_loopback_only():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise RuntimeError(
            f"the engines may dial out, and this network has {others}: use `make test-engines`"
        )


def start(kind, model, **options):
    """Returns at once, so that several can start together. The options are those of `Server`."""
    return ENGINES[kind](model, **options)


def _unused_port():
    """Below the kernel's own range, where any connection could take it during the start."""
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        if all(port != server.port for server in started):
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port


class Server:
    api_key = None

    def __init__(
        self,
        model,
        *,
        load_format=None,
        tp=1,
        pp=1,
        ep=False,
        dp=1,
        flags=(),
        env=None,
        tokenizer=False,
        prefix_cache=True,
        dtype="float32",
    ):
        """`flags` come last, and so win. A value of None in `env` removes the variable."""
        require_loopback_only()
        self.model, self.tp, self.pp, self.ep, self.dp = str(model), tp, pp, ep, dp
        self.venv = ROOT / f".venv-{self.kind}"
        self.port = _unused_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [
            *self._command(prefix_cache),
            *("--host", "127.0.0.1", "--port", self.port, "--dtype", dtype),
            *(("--load-format", load_format) if load_format else ()),
            *(() if tokenizer else ("--skip-tokenizer-init",)),
            *flags,
        ]
        self.command = [str(word) for word in command]
        path = {"PATH": f"{self.venv / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        self._probes = tempfile.TemporaryDirectory()
        variables = os.environ | path | ENVIRONMENT | self._environment() | (env or {})
        variables["RIG_PROBE"] = self._probes.name
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - the log outlives the engine
        self.process = subprocess.Popen(
            self.command,
            env={name: str(value) for name, value in variables.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._gone = False
        started.append(self)

    @property
    def log(self):
        file = self._output.fileno()
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def ready(self, seconds=300):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionError, TimeoutError):
                if self.get(self._ready_path, seconds=5)[0] == 200:
                    return self
            time.sleep(0.1)
        code = self.process.returncode
        why = f"is not ready after {seconds} s" if code is None else f"exited with {code}"
        raise RuntimeError(f"{self.kind} {why}. Its log ends:\n{self.log[-12_000:]}")

    def failure(self, seconds=300):
        """The log of a start that fails."""
        with suppress(RuntimeError):
            self.ready(seconds)
        assert self.process.returncode, "it did not exit with an error"
        return self.log

    def get(self, path, seconds=120):
        return self._request("GET", path, None, seconds)

    def post(self, path, body=None, seconds=120, headers=None):
        """The status, and the answer's JSON: its text if it is not JSON, and None if empty."""
        text = json.dumps({} if body is None else body)
        return self._request("POST", path, text, seconds, headers)

    def _request(self, method, path, body, seconds, headers=None):
        headers = {"Content-Type": "application/json"} | (headers or {})
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)) as link:
            link.request(method, path, body, headers)
            response = link.getresponse()
            text = response.read().decode()
        try:
            return response.status, json.loads(text)
        except json.JSONDecodeError:
            return response.status, text or None

    def require(self, path, body=None, headers=None):
        status, answer = self.post(path, body, headers=headers)
        assert status == 200, f"{path} answered {status}: {answer}"
        return answer

    def complete(self, text, **more):
        """The greedy continuation of a text. It needs `tokenizer=True`."""
        body = {"model": self.model, "prompt": text, "temperature": 0, "max_tokens": NEW_TOKENS}
        return self.require("/v1/completions", body | more)["choices"][0]["text"]

    def processes(self):
        """The living members of the process group, as pid to title and parent's pid."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError):
                state, parent, group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
                if int(group) == self.process.pid and state != "Z":
                    title = (folder / "cmdline").read_bytes().partition(b"\0")[0]
                    found[int(folder.name)] = title.decode(), int(parent)
        return found

    def rank_pids(self):
        """The processes that hold weights, by data-parallel and then tensor-parallel rank."""
        found = self.processes()
        # For a dense model, only the title of a vLLM worker's parent has the data-parallel rank.
        ranks = [
            (found.get(parent, ("",))[0], title, pid)
            for pid, (title, parent) in found.items()
            if self._rank_title in title
        ]
        return [pid for *_, pid in sorted(ranks)]

    def probe(self, pid, function, *arguments):
        """Calls a function of `rig_probe` in one of its processes."""
        (file := Path(self._probes.name, str(pid))).write_text(json.dumps([function, arguments]))
        os.kill(pid, rig_probe.SIGNAL)
        eventually((answer := file.with_suffix(".answer")).exists, 60)
        (result,) = json.loads(answer.read_text())
        answer.unlink()
        return result

    def probe_ranks(self, function, *arguments):
        return [self.probe(pid, function, *arguments) for pid in self.rank_pids()]

    def addresses(self):
        """Of every tensor, rank by rank."""
        return [
            {path: address for path, (address, _) in tensors.items()}
            for (tensors,) in self.probe_ranks("tensors")
        ]

    def stream(self, prompt, count):
        """The tokens of one greedy request, as they come."""
        path, body = self._streaming(prompt, count)
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as link:
            link.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            seen = 0
            for line in link.getresponse():
                if line.startswith(b"data: {"):
                    yield from (new := self._new_tokens(json.loads(line[6:]), seen))
                    seen += len(new)

    def stop(self, seconds=30):
        """SIGTERM to the server, as an orchestrator sends it, and then SIGKILL to what is left."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.kill()

    def kill(self):
        if self._gone:  # Its number may be another group's by now.
            return
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        eventually(lambda: not self.processes())
        self._probes.cleanup()
        self._gone = True


class Vllm(Server):
    kind = "vllm"
    _ready_path = "/health"
    _rank_title = "VLLM::Worker"

    def _command(self, prefix_cache):
        return [
            *(self.venv / "bin/vllm", "serve", self.model),
            *("--tensor-parallel-size", self.tp, "--data-parallel-size", self.dp),
            *("--pipeline-parallel-size", self.pp, "--api-server-count", 1),
            *(("--enable-expert-parallel",) if self.ep else ()),
            "--enable-prefix-caching" if prefix_cache else "--no-enable-prefix-caching",
            *("--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}'),
            *("--kv-cache-memory-bytes", 64 << 20, "--block-size", 32),
            *("--max-model-len", CONTEXT, "--max-num-seqs", 4),
        ]

    def _environment(self):
        # Once a model's description is in that cache, no process is started to inspect its class.
        return {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CACHE_ROOT": self.venv / "cache"}

    def tokens(self, prompts=PROMPTS, *, replica=None, lora=None):
        body = {"prompt": prompts, "temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
        body |= {"return_token_ids": True, "model": lora}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        answer = self.require("/v1/completions", body, headers)
        return [choice["token_ids"] for choice in answer["choices"]]

    def label(self):
        """The version that the engine itself says it runs."""
        return self.get("/weight_info")[1]["weight_version"]

    def pause(self):
        self.require("/pause?mode=keep")

    def resume(self):
        return self.post("/resume")

    def sleep(self):
        self.require("/sleep?level=1")

    def wake(self):
        self.require("/wake_up")

    def _streaming(self, prompt, count):
        body = {"prompt": prompt, "temperature": 0, "max_tokens": count, "ignore_eos": True}
        return "/v1/completions", body | {"return_token_ids": True, "stream": True}

    def _new_tokens(self, event, seen):
        return event["choices"][0]["token_ids"] or []


class Sglang(Server):
    kind = "sglang"
    api_key = secrets.token_hex(8)
    _ready_path = "/ready"
    _rank_title = "sglang::scheduler"
    _models = frozenset({"llama", "llama_eagle", "llama_eagle3", "qwen2", "qwen3", "qwen3_moe"})

    def _command(self, prefix_cache):
        return [
            *(self.venv / "bin/python", "-m", "sglang.launch_server", "--model-path", self.model),
            *("--tp-size", self.tp, "--dp-size", self.dp, "--admin-api-key", self.api_key),
            *("--pp-size", self.pp, "--ep-size", self.tp if self.ep else 1),
            *(() if prefix_cache else ("--disable-radix-cache",)),
            *("--device", "cpu", "--attention-backend", "torch_native"),
            *("--sampling-backend", "pytorch", "--grammar-backend", "none"),
            *("--disable-overlap-schedule", "--skip-server-warmup"),
            "--sleep-on-idle",  # Or each idle rank spins on a core.
            *("--mem-fraction-static", 0.5, "--max-total-tokens", 4 * CONTEXT),
            *("--context-length", CONTEXT, "--max-running-requests", 4),
        ]

    def _environment(self):
        # SGLang wants a NUMA node for each rank, unless it is given their cores.
        cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
        # It also imports every model that it knows, unless told which to leave out.
        modules = self.venv.glob("lib/*/site-packages/sglang/srt/models/*.py")
        unused = sorted({module.stem for module in modules} - self._models)
        return {
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * self.tp * self.pp * self.dp),
            "SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused),
        }

    def tokens(self, prompts=PROMPTS, *, replica=None, lora=None):
        greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        body = {"input_ids": prompts, "sampling_params": greedy}
        answer = self.require("/generate", body | {"routed_dp_rank": replica, "lora_path": lora})
        return [each["output_ids"] for each in answer]

    def label(self):
        return self.get("/model_info")[1]["weight_version"]

    def pause(self):
        self.require("/pause_generation", {"mode": "retract"})

    def resume(self):
        return self.post("/continue_generation", {"torch_empty_cache": False})

    def sleep(self):
        self.require("/release_memory_occupation")

    def wake(self):
        self.require("/resume_memory_occupation")

    def _streaming(self, prompt, count):
        greedy = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return "/generate", {"input_ids": prompt, "sampling_params": greedy, "stream": True}

    def _new_tokens(self, event, seen):
        return event["output_ids"][seen:]


ENGINES = {engine.kind: engine for engine in (Vllm, Sglang)}
