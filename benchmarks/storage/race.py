"""One `load` beside the other loaders, each of which runs with several settings."""

from benchmarks.storage.rig import ORIGIN

WEIGHTWIRE = "weightwire"
S3, DISK = "MinIO", "a cold disk"
KINDS = {"Run:ai": "RunAI", "fastsafetensors": "Fastsafetensors", "safetensors": "Safetensors"}


def _turns(source, nbytes):
    # By default Run:ai's buffers are as large as the model, and touching them takes time.
    ring = {"memory_limit": nbytes // 8}
    if source == S3:
        return [
            ("Run:ai", ring | {"concurrency": 1, "s3_max_inflight_mib": 64}),
            ("Run:ai", ring | {"concurrency": 1}),
            ("Run:ai", ring | {"concurrency": 2, "chunk_bytesize": 32 << 20}),
            ("fastsafetensors", {"streams_per_file": 1, "odirect": 0, "max_threads": 4}),
            ("safetensors", {"streams_per_file": 1, "backend": "mmap"}),
        ]
    return [
        ("Run:ai", {}),
        ("Run:ai", ring),
        ("Run:ai", {"memory_limit": nbytes // 4}),
        ("fastsafetensors", {"odirect": 1}),
        ("fastsafetensors", {"odirect": 1, "max_threads": 4}),
        ("safetensors", {"files_at_once": 4, "backend": "mmap"}),
        ("safetensors", {"files_at_once": 4, "backend": "pread"}),
    ]


def load(rig, size, rounds):
    """Every reader is on the origin's host, and so reaches it over loopback."""
    checkpoint = rig.upload(size, keep=True)
    with rig.lab() as lab:
        # So that no counted turn is the one for which MinIO has to read its disk.
        yield "uncounted", rig.run_weightwire(lab, checkpoint, [ORIGIN])
        for source in (S3, DISK):
            cold_disk = source == DISK
            for _ in range(rounds):
                record = rig.run_weightwire(lab, checkpoint, [ORIGIN], cold_disk=cold_disk)
                yield f"{source}, {WEIGHTWIRE}", record
                for name, settings in _turns(source, checkpoint.nbytes):
                    record = rig.run_baseline(lab, checkpoint, KINDS[name], settings, cold_disk)
                    shown = " ".join(f"{key}={value}" for key, value in settings.items())
                    yield f"{source}, {name}, {shown or 'defaults'}", record
