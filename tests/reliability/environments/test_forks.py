import hashlib
import json

from tests.reliability.environments.journey import digests_of_files


def test_a_data_loader_forks_beside_transfers(host, checkpoint, work, arrays):
    result = host().run("-m", "tests.reliability.environments.loader", checkpoint, work)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    tensors = {name: hashlib.sha256(array).hexdigest() for name, array in arrays.items()}
    files = digests_of_files(checkpoint)
    assert json.loads(result.stdout) == {"tensors": [tensors] * 8, "files": [files] * 3}
