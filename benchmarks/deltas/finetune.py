"""Fine-tunes SmolLM2-135M with AdamW, and counts what each step changes and sends as bfloat16."""

import argparse
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightwire as ww
from benchmarks.deltas import steps, xor_zstd
from benchmarks.rows import say_table
from tests.integrations.engines.support.download import smollm2
from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

_MODEL = "smollm2"
_BATCH = (2, 128)
_LINK = {"transport": "tcp", "max_upload_rate": "125MB"}  # 1 Gbit/s.


def _options():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add("--rate", type=float, nargs="+", default=[1e-6], help="of learning (default: 1e-6)")
    add("--steps", type=int, default=24, help="(default: 24)")
    add("--every", type=int, default=1, metavar="N", help="show the first step, and each Nth")
    add(
        "--mid-run",
        action="store_true",
        help="start each master weight anywhere among the values that round to it, as after many "
        "steps. Those of a bfloat16 checkpoint are all as far as can be from their next change.",
    )
    return parser.parse_args()


def _batches(folder):
    """Python's reference manual, which is English text that needs no download."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
    rows, length = _BATCH
    while True:
        starts = torch.randint(len(tokens) - length, (rows,))
        yield torch.stack([tokens[start : start + length] for start in starts])


def _scatter_within_rounding(model):
    """bfloat16 is the upper half of float32."""
    for parameter in model.parameters():
        bits = parameter.data.view(torch.int32)
        bits += torch.randint_like(bits, 1 - (1 << 15), 1 << 15) * (parameter != 0)


def _rounded(model):
    """By torch, so that it is independent of what `publish` makes."""
    return {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


def _versions(model, folder, rate, count):
    """Yields the loss of each step once it is taken, after a None for the starting weights."""
    yield None
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    for _, tokens in zip(range(count), _batches(folder), strict=False):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _cells(old, new, report):
    old, new = steps.flat_words(old), steps.flat_words(new)
    changed = sum((a != b).sum() for a, b in zip(old, new, strict=True)) / sum(map(len, new))
    xor_bytes = sum(map(len, xor_zstd.encode(xor_zstd.blocks_of(old), xor_zstd.blocks_of(new))))
    shares = changed, report.wire_bytes / report.nbytes, xor_bytes / report.nbytes
    return format_bytes(report.wire_bytes), *(f"{share:.2%}" for share in shares)


def _rows(folder, rate, options):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if options.mid_run:
        _scatter_within_rounding(model)
    into = {name: torch.zeros_like(tensor) for name, tensor in _rounded(model).items()}
    with (
        ww.serve() as coordinator,
        ww.connect(coordinator.address, **_LINK) as trainer,
        ww.connect(coordinator.address, transport="tcp") as reader,
    ):
        old = None
        for step, loss in enumerate(_versions(model, folder, rate, options.steps)):
            version, new = f"step-{step}", _rounded(model)
            with trainer.publish(_MODEL, version, model, dtype=torch.bfloat16, delta=True):
                report = reader.pull(_MODEL, version, into).report
            if steps.sha256(into.values()) != steps.sha256(new.values()):
                sys.exit(f"The reader ended step {step} with WRONG BYTES")
            if step == 1 or (step and not step % options.every):
                yield f"{rate:g}", str(step), f"{loss:.2f}", *_cells(old, new, report)
            old = new


def main():
    options, folder = _options(), smollm2()
    rows = [row for rate in options.rate for row in _rows(folder, rate, options)]
    head = ["Learning rate", "Step", "Loss", "Sent", "Values changed"]
    say_table([*head, "Sent, of the model", "XOR with zstd"], rows)
    say(f"- A step has {_BATCH[0]} sequences of {_BATCH[1]} tokens.")


if __name__ == "__main__":
    main()
