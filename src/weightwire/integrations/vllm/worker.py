"""In a vLLM worker: the rank, and the calls to the worker that it must know of."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from vllm.v1.worker.worker_base import WorkerWrapperBase

from weightwire.errors import InvalidInput, WeightwireError
from weightwire.integrations.compile_caches.keys import vllm_key
from weightwire.integrations.engine.control import Control
from weightwire.integrations.engine.options import Options
from weightwire.integrations.engine.rank import Rank
from weightwire.integrations.hooks import wrap
from weightwire.integrations.vllm import FORMAT
from weightwire.integrations.vllm.engine import VllmEngine
from weightwire.integrations.vllm.front import log_through_vllm

_loaded: dict[int, tuple[Control, str]] = {}  # By the id of its model's config, with its path.


def load_target(loader: Any, vllm_config: Any, model_config: Any, prefix: str) -> nn.Module:
    log_through_vllm()
    options = Options.parse(loader.load_config.model_loader_extra_config)
    if not options.checkpoint:  # Whoever made the config went round vLLM's arguments.
        revision = getattr(model_config.revision, "resolved", model_config.revision)
        options = options._replace(checkpoint=model_config.model, revision=revision or "")
    engine = VllmEngine(loader, vllm_config, model_config, options)
    rank = Rank(engine, options, vllm_key(vllm_config))
    engine.build(prefix, rank.checkpoint_names())
    rank.start()
    _loaded[id(model_config)] = Control(rank), model_config.model
    _intercept()
    return engine.model


def rank_of(model_config: Any) -> Rank:
    if id(model_config) not in _loaded:
        raise InvalidInput(f"The backend {FORMAT!r} needs --load-format {FORMAT} too: add that")
    return _loaded[id(model_config)][0].rank


def reload_target(model_config: Any) -> bool:
    """`reload_weights` with no arguments, as after a level-2 sleep, brings back what it ran."""
    rank = rank_of(model_config)
    if rank.version is None or model_config.model != _loaded[id(model_config)][1]:
        rank.give_up()
        return False
    rank.reload()
    return True


def _intercept() -> None:
    """Executors call the wrapper, which passes all that it lacks to a worker of any class."""
    for name, around in _CALLS.items():
        if name not in vars(WorkerWrapperBase):
            setattr(WorkerWrapperBase, name, _passing_on(name))
        wrap(WorkerWrapperBase, name, around)


def _passing_on(name: str) -> Callable[..., Any]:
    return lambda wrapper, *args, **kwargs: getattr(wrapper.worker, name)(*args, **kwargs)


def _if_ours(around: Callable[..., Any]) -> Callable[..., Any]:
    """One process may run several engines, in turn."""

    def dispatch(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if (found := _loaded.get(id(getattr(wrapper.worker, "model_config", None)))) is None:
            return original(wrapper, *args, **kwargs)
        return around(
            found[0], wrapper.worker, lambda: original(wrapper, *args, **kwargs), *args, **kwargs
        )

    return dispatch


@contextmanager
def _raising_once(worker: Any) -> Iterator[None]:
    """vLLM reads no more answers after one that is an error, and takes them for the next call's."""
    try:
        yield
    except (WeightwireError, RuntimeError) as error:
        # vLLM's own refusals of calls out of turn are the same at every rank, as ours are.
        is_shared = isinstance(error, WeightwireError) or "start_weight_update" in str(error)
        if not is_shared or worker.rank == worker.parallel_config.world_size - 1:
            raise


def _answer(control: Control, worker: Any, call: Any, request: str = "") -> dict[str, Any]:
    transfer, why_not = worker.vllm_config.weight_transfer_config, ""
    if transfer is None or transfer.backend != FORMAT:
        why_not = f"""start it with --weight-transfer-config '{{"backend": "{FORMAT}"}}'"""
    try:
        return control.answer(json.loads(request), why_not)
    except (TypeError, ValueError):
        return control.answer(None)


def _warm_up(control: Control, worker: Any, call: Any) -> Any:
    result = call()
    control.rank.ready(with_code=worker.model_config.trust_remote_code)
    return result


def _sleep(control: Control, worker: Any, call: Any, level: int = 1) -> None:
    control.rank.sleep(discards=level > 1)
    call()


def _wake(control: Control, worker: Any, call: Any, tags: list[str] | None = None) -> None:
    call()
    if (tags is None or "weights" in tags) and control.rank.wake():
        worker.model_runner.on_target_weights_replaced()


def _start_update(control: Control, worker: Any, call: Any) -> None:
    transfer = worker.vllm_config.weight_transfer_config
    if transfer is not None and transfer.backend != FORMAT:
        control.rank.give_up()
    elif transfer is not None and worker._weight_update_active:  # Its last caller has died.
        worker._end_weight_update(refresh=False)
    call()


def _update(control: Control, worker: Any, call: Any, *args: Any, **kwargs: Any) -> None:
    with _raising_once(worker):
        call()


def _overwrite(control: Control, worker: Any, call: Any, *args: Any, **kwargs: Any) -> None:
    control.rank.give_up()
    call()


def _reload(
    control: Control,
    worker: Any,
    call: Any,
    weights_iterator: object = None,
    *args: Any,
    **more: Any,
) -> None:
    if weights_iterator is not None:
        control.rank.give_up()
    _update(control, worker, call)


def _shut_down(control: Control, worker: Any, call: Any) -> None:
    del _loaded[id(worker.model_config)]
    control.rank.close()
    call()


_CALLS = {
    name: _if_ours(around)
    for name, around in {
        FORMAT: _answer,
        "compile_or_warm_up_model": _warm_up,
        "sleep": _sleep,
        "wake_up": _wake,
        "start_weight_update": _start_update,
        "update_weights": _update,
        "finish_weight_update": _update,
        "reset_weights": _overwrite,
        "reload_weights": _reload,
        "shutdown": _shut_down,
    }.items()
}
