"""What the demo's two processes do. Each call on `weightwire` is what a user would write."""

import dataclasses
import os
from typing import Any

import weightwire as ww
from weightwire.cli.output import showing_progress

_PROMPT = "What is the capital of France?"
_NEW_TOKENS = 16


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

    def publish(self, server: str, name: str) -> None:
        _connect(server).publish(name, "demo", self._model)

    def pull(self, server: str, name: str) -> dict[str, Any]:
        with showing_progress("Pulling"):
            holding = _connect(server).pull(name, "demo", into=self._model)
        return dataclasses.asdict(holding.report)

    def hold_checkpoint(self, server: str, folder: str) -> dict[str, Any]:
        return dataclasses.asdict(_connect(server).load(folder).report)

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


def _connect(server: str) -> ww.Client:
    return ww.connect(server, host="127.0.0.1", port=0)  # Whatever the environment is set up for.


def _transformers() -> Any:
    import transformers

    library: Any = transformers
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    return library
