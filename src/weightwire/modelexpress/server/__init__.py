"""What `weightwire serve` answers to stock clients."""

from weightwire.addresses import Address
from weightwire.coordinator.mounts import Mount
from weightwire.coordinator.stores.base import Store
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.records_pb2 import SurveyReply, SurveyRequest
from weightwire.modelexpress.server.basics import Basics
from weightwire.modelexpress.server.models import Models
from weightwire.modelexpress.server.permits import Permits
from weightwire.modelexpress.server.refit import Refit
from weightwire.modelexpress.server.sources import Sources
from weightwire.modelexpress.server.versions import Versions
from weightwire.settings import Settings


class StockServer:
    def __init__(self, settings: Settings, store: Store) -> None:
        basics = Basics()
        self._sources = Sources(store, settings.stale_after, settings.forget_after)
        self._versions = Versions(store, settings.forget_after)
        self._models = Models(settings)
        permits = Permits(self._sources, self._versions)
        self.mounts = [
            Mount(services.P2P, self._sources, permits),
            Mount(services.REFIT, Refit(store, self._versions), permits),
            Mount(services.MODEL, self._models, permits),
            Mount(services.OVERVIEW, self, permits),
            Mount(services.HEALTH, basics, None, is_open=True),
            Mount(services.API, basics, permits),
        ]

    def survey(self, request: SurveyRequest) -> SurveyReply:
        return SurveyReply(sources=self._sources.all(), versions=self._versions.all())

    def start(self, address: Address) -> None:
        self._models.start(address)

    def close(self) -> None:
        self._models.close()
