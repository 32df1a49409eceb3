"""What each engine keys its caches by."""

from typing import Any


def vllm_key(vllm_config: Any) -> dict[str, str]:
    return {"engine": "vllm"}


def sglang_key(server_args: Any) -> dict[str, str]:
    return {"engine": "sglang"}
