"""One process of a Flower federation under measurement, in its fastest mode: `start_server`.

Without training its clients return the weights untouched, which is less work than ours do.
With training they use our model, optimiser and schedule, as `--preset fedavg` sets them.
"""

import threading
import time
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from benchmarks.overhead.job import Job, mark


class Training:
    """The model and data of a job, as fedmq would train them."""

    def __init__(self, job: Job) -> None:
        from fedmq.local.federation import Federation
        from fedmq_aggregator.evaluation.central import Evaluator
        from fedmq_shared.config.loading import resolve
        from fedmq_shared.torch.model import TorchModel

        self.settings = resolve(job.data_settings() | {"preset": "fedavg"})
        self.federation = Federation.named(self.settings)
        spec = self.federation.spec
        assert spec.validation
        self.network = TorchModel(spec.task, job.seed, "cpu", None)
        self.evaluator = Evaluator(self.network, spec.validation)

    def accuracy(self, vector: Any) -> float:
        from fedmq_shared.tensors.layout import Weights

        return self.evaluator.score(Weights(vector, {})).accuracy

    def fit(self, index: int, vector: Any, round_: int) -> tuple[Any, int]:
        from fedmq_client.interfaces import TrainRequest
        from fedmq_client.torch.trainer import TorchTrainer
        from fedmq_shared.tensors.layout import Weights

        trainer = TorchTrainer(self.federation.spec.task, self.federation.shards[index], "cpu")
        rate, rng = self.settings.learning_rate_in(round_), np.random.default_rng([index, round_])
        request = TrainRequest(
            Weights(vector, {}), self.settings.config, rate, {}, rng, threading.Event()
        )
        return vector + trainer.train(request).delta, trainer.examples


def serve(job: Job, training: Training | None) -> None:
    mark("idle")
    started = 0.0

    class Marked(FedAvg):  # type: ignore[misc]
        """FedAvg that prints a mark after each round."""

        def initialize_parameters(self, client_manager: Any) -> Any:
            nonlocal started
            mark("listening")
            client_manager.wait_for(job.clients)
            started = time.monotonic()
            noise = np.random.default_rng(0).standard_normal(job.parameters, np.float32)
            return ndarrays_to_parameters([training.network.read().vector if training else noise])

        def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
            merged, metrics = super().aggregate_fit(server_round, results, failures)
            accuracy = training and training.accuracy(parameters_to_ndarrays(merged)[0])
            seconds = time.monotonic() - started
            mark("round", accuracy=accuracy, seconds=seconds, updates=len(results))
            return merged, metrics

    strategy = Marked(
        fraction_evaluate=0,
        min_fit_clients=job.clients,
        min_available_clients=job.clients,
        on_fit_config_fn=lambda round_: {"round": round_},
    )
    config = ServerConfig(num_rounds=job.rounds)
    start_server(server_address=f"127.0.0.1:{job.port}", config=config, strategy=strategy)


def take_part(job: Job, training: Training | None) -> None:
    class Device(NumPyClient):  # type: ignore[misc]
        """A Flower client that trains, or returns the weights untouched."""

        def fit(self, parameters: Any, config: Any) -> Any:
            if training is None:
                return parameters, 100, {}
            vector, examples = training.fit(job.indices[0], parameters[0], config["round"])
            return [vector], examples, {}

    start_client(server_address=f"127.0.0.1:{job.port}", client=Device().to_client(), insecure=True)


if __name__ == "__main__":
    given = Job.from_arguments()
    (take_part if given.indices else serve)(given, None if given.parameters else Training(given))
