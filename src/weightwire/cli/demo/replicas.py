"""What the demo's processes do. Each call on `weightwire` is what a user would write."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import weightwire as ww
from weightwire.aliases import PREFIXES
from weightwire.cli.output import showing_progress
from weightwire.settings import MIN_UPLOAD_RATE
from weightwire.telemetry import progress_listener

_PROMPT = "What is the capital of France?"
_NEW_TOKENS = 16
FILL_SECONDS = 3  # Uploads are held back to this, or there would be nothing to watch.


class Replica:
    def generate_checkpoint(self, folder: str) -> str:
        library = _transformers()
        config = library.LlamaConfig(
            vocab_size=8192,
            hidden_size=512,
            intermediate_size=1536,
            num_hidden_layers=8,
            num_attention_heads=8,
            initializer_range=0.1,  # Large enough for the layers to decide the next token.
            eos_token_id=None,
        )
        library.LlamaForCausalLM(config).save_pretrained(folder)
        return folder

    def load(self, folder: str) -> int:
        self._folder = folder
        self._model = _transformers().AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        return os.getpid()

    def build_random(self, folder: str) -> int:
        library, self._folder = _transformers(), folder
        config = library.AutoConfig.from_pretrained(folder)
        self._model = library.AutoModelForCausalLM.from_config(config, dtype=config.dtype).eval()
        return os.getpid()

    def publish(self, server: str, name: str) -> dict[str, Any]:
        nbytes = sum(parameter.nbytes for parameter in self._model.parameters())
        client = _connect(server, name="the original", max_upload_rate=_rate_for(nbytes))
        return _names(client.publish(name, "demo", self._model))

    def hold_checkpoint(self, server: str, folder: str) -> dict[str, Any]:
        nbytes = _connect(server).resolve(folder).nbytes
        client = _connect(server, name="the original", max_upload_rate=_rate_for(nbytes))
        return _names(client.load(folder))

    def get_ready(self, server: str, name: str, nbytes: int) -> None:
        self._client = _connect(
            server, name=name, transport="tcp", max_upload_rate=_rate_for(nbytes)
        )

    def start_filling(self, model: str, version: str) -> None:
        def count(done: int, total: int) -> None:
            self._done = done

        def fill() -> ww.Holding:
            progress_listener.set(count)
            return self._client.pull(model, version)

        self._done = 0
        self._filling = ThreadPoolExecutor(1).submit(fill)

    def progress(self) -> tuple[int, dict[str, Any] | None]:
        """The bytes that have arrived, and the report once there is one."""
        ended = self._filling.done()
        return self._done, dataclasses.asdict(self._filling.result().report) if ended else None

    def copy(self, server: str, model: str, version: str) -> dict[str, Any]:
        return dataclasses.asdict(_connect(server).pull(model, version, serve=False).report)

    def pull(self, server: str, name: str) -> dict[str, Any]:
        with showing_progress("Pulling"):
            holding = _connect(server).pull(name, "demo", into=self._model, serve=False)
        return dataclasses.asdict(holding.report)

    def answer(self) -> dict[str, Any]:
        import torch

        tokenizer, prompt = None, [5, 17, 42]
        if os.path.exists(os.path.join(self._folder, "tokenizer.json")):
            tokenizer = _transformers().AutoTokenizer.from_pretrained(self._folder)
            chat = [{"role": "user", "content": _PROMPT}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            prompt = tokenizer.encode(text)
        ids = torch.tensor([prompt])
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS, do_sample=False
        )
        tokens = output[0, len(prompt) :].tolist()
        return {
            "prompt": _PROMPT if tokenizer else str(prompt),
            "tokens": tokens,
            "text": tokenizer.decode(tokens, skip_special_tokens=True)
            if tokenizer
            else str(tokens),
        }


def _names(holding: ww.Holding) -> dict[str, Any]:
    return {"model": holding.model, "version": holding.version, "nbytes": holding.report.nbytes}


def _connect(server: str, **settings: Any) -> ww.Client:
    of_the_token = ("WEIGHTWIRE_TOKEN", "WEIGHTWIRE_TOKEN_FILE", "MX_AUTH_TOKEN_PATH")
    for variable in [name for name in os.environ if name.startswith(("WEIGHTWIRE_", *PREFIXES))]:
        if variable not in of_the_token:  # The rest may be set up for a real fleet.
            del os.environ[variable]
    return ww.connect(server, **settings)


def _rate_for(nbytes: int) -> int:
    return max(nbytes // FILL_SECONDS, MIN_UPLOAD_RATE)


def _transformers() -> Any:
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library
