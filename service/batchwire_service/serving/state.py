"""What a server holds while it runs."""

from collections.abc import Mapping

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.server import Settings
from batchwire_service.datasets.catalog import Catalog
from batchwire_service.serving.streams import StreamRegistry
from batchwire_service.serving.trainers import TrainerRegistry


class ServerState:
    """The datasets, open streams and trainers' reports that the gRPC and HTTP sides share."""

    def __init__(self, settings: Settings, datasets: Mapping[str, DatasetSettings]) -> None:
        self.settings = settings
        self.catalog = Catalog(datasets, settings)
        self.streams = StreamRegistry(self.catalog.budget, settings, self.catalog.stopping)
        self.trainers = TrainerRegistry()
