"""How full an engine's KV cache is, from its Prometheus metrics."""

import math
import re

from weightwire.fabric.load.deadline import seconds_until
from weightwire.fabric.load.scrape import scrape

_GAUGES_BY_PREFERENCE = (
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "sglang:cache_usage",
    "dynamo_component_gpu_cache_usage_percent",
)
_LONGEST_LINE = 8192


def kv_cache_use(url: str, deadline: float) -> float:
    """The fullest series of the first gauge that has one. Raises `OSError` or `ValueError`."""
    page = b"\n" + scrape(url, deadline)
    for gauge in _GAUGES_BY_PREFERENCE:
        shares = []
        # The parser takes far longer over a whole page, and gives up at any line that it dislikes.
        for line in re.finditer(rb"\n[ \t]*%b[ \t{].*" % gauge.encode(), page):
            seconds_until(deadline)
            shares += _shares_in(line[0])
        if shares:
            return max(shares)
    raise ValueError(f"the metrics URL has no value for any of {', '.join(_GAUGES_BY_PREFERENCE)}")


def _shares_in(line: bytes) -> list[float]:
    from prometheus_client.parser import text_string_to_metric_families

    if len(line) > _LONGEST_LINE:
        return []
    try:
        families = list(text_string_to_metric_families(line.decode(errors="replace")))
    except (ValueError, IndexError, OverflowError):
        return []
    values = [sample.value for family in families for sample in family.samples]
    return [float(min(value, 1)) for value in values if 0 <= value < math.inf]
