"""The weight transfer backend. All of an update happens in `update_weights`, or none of it."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from weightwire.errors import InvalidInput
from weightwire.integrations.vllm.worker import rank_of


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    pass


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    model: str
    version: str


class TransferEngine(WeightTransferEngine[InitInfo, UpdateInfo]):  # type: ignore[misc]
    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rank = rank_of(self.model_config)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The base would then wait for an accelerator, which a CPU lacks. Our copies have ended."""
        if not isinstance(update_info, dict) or update_info.keys() != {"model", "version"}:
            raise InvalidInput('`update_info` takes "model" and "version", and nothing else')
        self.receive_weights(UpdateInfo(**update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._rank.is_asleep:
            raise InvalidInput("The weights are asleep: first call /wake_up?tags=weights")
        self._rank.apply(update_info.model, update_info.version)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """There is no group to join."""

    def start_weight_update(self) -> None:
        """The weights stay whole until a version has been fetched and checked."""

    def finish_weight_update(self) -> None:
        """They have been post-processed already."""

    def shutdown(self) -> None:
        """The rank lasts as long as its worker."""
