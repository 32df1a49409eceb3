"""Its services, under the names by which stock clients call them."""

from types import ModuleType

from weightwire.modelexpress.protocol import (
    api_pb2,
    health_pb2,
    model_pb2,
    p2p_pb2,
    records_pb2,
    refit_pb2,
)
from weightwire.protocol.routes import Service

SMALL_MESSAGE_BYTES = 4 << 20
LARGE_MESSAGE_BYTES = 100 << 20


def _stock(module: ModuleType, name: str, max_request_bytes: int = SMALL_MESSAGE_BYTES) -> Service:
    package = module.DESCRIPTOR.package.rpartition(".")[2]
    calls = module.DESCRIPTOR.services_by_name[name]
    return Service(f"model_express.{package}.{name}", calls, max_request_bytes)


P2P = _stock(p2p_pb2, "P2pService", LARGE_MESSAGE_BYTES)
REFIT = _stock(refit_pb2, "RefitService", LARGE_MESSAGE_BYTES)
MODEL = _stock(model_pb2, "ModelService")
HEALTH = _stock(health_pb2, "HealthService")
API = _stock(api_pb2, "ApiService")
WORKER = _stock(p2p_pb2, "WorkerService")
REFIT_WORKER = _stock(refit_pb2, "RefitWorkerService")

_OVERVIEW = records_pb2.DESCRIPTOR.services_by_name["Overview"]
OVERVIEW = Service(_OVERVIEW.full_name, _OVERVIEW, SMALL_MESSAGE_BYTES)
