"""What `weightwire serve` answers to stock clients."""

from weightwire.addresses import Address
from weightwire.coordinator.mounts import Access, Mount
from weightwire.coordinator.stores.base import Store
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.server.basics import Basics
from weightwire.settings import Settings


class StockServer:
    def __init__(self, settings: Settings, store: Store) -> None:
        basics = Basics()
        self.mounts = [
            Mount(services.HEALTH, basics, Access.OPEN),
            Mount(services.API, basics, Access.BEARER),
        ]

    def start(self, address: Address) -> None:
        pass

    def close(self) -> None:
        pass
