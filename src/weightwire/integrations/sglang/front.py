"""In SGLang's front process, once the flag has been seen: the model's files, and the HTTP route."""

import json
from typing import Any

from weightwire.integrations.engine.files import prepare
from weightwire.integrations.engine.options import Options
from weightwire.integrations.sglang import FORMAT, SGLANG

_CONTROL = "sglang.srt.managers.tokenizer_control_mixin"


def prepare_front(server_args: Any) -> None:
    SGLANG.require(["sglang.srt.arg_groups.overrides:declare_resolution"])
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.environ import envs

    options, model = Options.parse(server_args.model_loader_extra_config), server_args.model_path
    if envs.SGLANG_USE_MODELSCOPE.get():
        return
    with_code = bool(server_args.trust_remote_code)
    options, folder = prepare(model, server_args.revision, options, with_code=with_code)
    decided = {"model_loader_extra_config": json.dumps(options.as_extra())}
    if options.version:
        decided["weight_version"] = options.version
    if folder:
        name = server_args.served_model_name or model.rpartition("://")[2]  # It allows no colon.
        decided |= {"model_path": folder, "served_model_name": name}
        decided |= {"tokenizer_path": folder} if server_args.tokenizer_path == model else {}
    declare_resolution(server_args, FORMAT, **decided)


async def ask(manager: Any, request: Any) -> Any:
    """SGLang's own route would hold up all requests for a poll, and refuses data parallelism."""
    SGLANG.require([f"{_CONTROL}:TokenizerControlMixin._weight_update_session_replies"])
    manager.auto_create_handle_loop()
    send, payload = manager.plugin_weight_update_communicator, request.payload
    writes = payload.get("step") == "apply" and payload.get("lora") is None
    replies = await (
        manager._weight_update_session_replies(send, request) if writes else send(request)
    )
    if not all(reply.success for reply in replies):
        return type(replies[0]).merged(replies)
    answers = [answer for reply in replies for answer in json.loads(reply.message)]
    if writes and not any("error" in answer for answer in answers):
        manager._update_weight_version_if_provided(payload["version"])
        if manager.mm_processor is not None:
            manager.mm_processor.clear_preprocess_cache()
    return type(replies[0])(success=True, message=json.dumps(answers))
