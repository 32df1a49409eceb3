"""iperf3, as the most that TCP gets out of a link."""

import json
import subprocess

from benchmarks.swarm.lab import Failed


def measure(lab, source, reader, nbytes, streams, patience):
    output = {"stdout": subprocess.PIPE, "text": True}
    server = lab.start(source.name, f"iperf3 -s -1 -i 0 -B {source.address} --forceflush", **output)
    if not any("listening" in line for line in server.stdout):
        raise Failed("iperf3's server did not start")
    # Reversed, or it would stop when the last byte is written, and not when it has arrived.
    command = f"iperf3 -c {source.address} --reverse --json -n {nbytes} -P {streams}"
    try:
        result = json.loads(
            lab.start(reader.name, command, **output).communicate(None, patience)[0]
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"iperf3 did not finish in {patience:.0f} s") from None
    if "error" in result:
        raise Failed(f"iperf3: {result['error']}")
    return {
        "seconds": 8 * nbytes / result["end"]["sum_received"]["bits_per_second"],
        "retransmits": result["end"]["sum_sent"]["retransmits"],
    }
