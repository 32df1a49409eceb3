"""A trainer whose DataLoader forks, as a program. It takes a checkpoint and a folder to work in.

It prints the SHA-256 of all that arrived, in this process and in the loader's workers.
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file
from torch.utils.data import DataLoader

import weightwire as ww
from tests.reliability.environments.journey import digests_of_files, digests_of_tensors
from tests.support.commands import running


def epoch(collate):
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    return list(DataLoader(range(2), collate_fn=collate, **options))


def pull_with_a_client_of_its_own(_):
    with ww.connect(timeout=120) as client:
        return digests_of_tensors(client.pull("policy", "1").tensors)


def main(checkpoint, work):
    tensors, files = [], []
    with running("serve"), ww.connect(timeout=120) as trainer, ThreadPoolExecutor(1) as pool:

        def read(number):
            with ww.connect(transport=("tcp", "auto")[number % 2], timeout=120) as reader:
                for holding in reader.pull("policy", "1"), reader.load("org/model"):
                    tensors.append(digests_of_tensors(holding.tensors))
                files.append(digests_of_files(reader.fetch("org/model", work / str(number)).path))

        trainer.publish("policy", "1", load_file(checkpoint / "model.safetensors"))
        waiting = pool.submit(trainer.wait, "policy", "1", timeout=400)  # Open at every fork.
        for number in range(2):
            with ThreadPoolExecutor(1) as beside:
                reading = beside.submit(read, number)
                assert epoch(sum) == [0, 1]
                reading.result()
        tensors += epoch(pull_with_a_client_of_its_own)
        read(2)
        trainer.publish("policy", "2", checkpoint)
        assert waiting.result() == "2"
    return {"tensors": tensors, "files": files}


if __name__ == "__main__":
    print(json.dumps(main(*map(Path, sys.argv[1:]))))
