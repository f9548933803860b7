"""What privacy costs in accuracy, and an audit of the guarantee."""

import itertools
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from onnx import TensorProto, helper, numpy_helper
from opacus import PrivacyEngine
from scipy.stats import beta
from torch.utils.data import DataLoader, TensorDataset

import fedmq
from benchmarks.context import Context, test_accuracy
from fedmq.experiments.compare import total_bytes
from fedmq.local.federation import Federation
from fedmq.reporting.tabulate import markdown, mean_and_std
from fedmq.simulator.simulation import ClientSpec
from fedmq_aggregator.graphs import export_graphs
from fedmq_client.interfaces import TrainRequest
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.privacy.account import PrivacyAccount
from fedmq_client.privacy.store import PrivacyStore
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_client.training.noise import CLIPPING_NORM
from fedmq_shared.config.loading import revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.graphs.bundle import Graph, unpack_bundle
from fedmq_shared.graphs.inspection import OPSET
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Weights
from fedmq_shared.torch.datasets import read_batch

SEEDS = range(2)
MNIST = {"dataset": "mnist", "partition": "iid", "epsilon": 3}
EPSILONS = (1, 3, 8, None)
CANARIES, GUESSES = 2000, 200
CANARY_TASK = fedmq.Task(
    lambda: torch.nn.Linear(CANARIES, 1, bias=False), lambda out, _: -10 * out.mean()
)

Trainer = TorchTrainer | OnnxTrainer
MakeTrainer = Callable[[ArrayDataset, TrainConfig], Trainer]


def against_opacus(context: Context) -> str:
    runs = context.runs("privacy/mnist", SEEDS, MNIST)
    with warnings.catch_warnings(action="ignore"):  # Opacus', of its seeded generator
        plain = [_plain_fedavg(context.settings(**MNIST, seed=seed)) for seed in SEEDS]
    dense = 2 * len(runs[0]["clients"]) * len(runs[0]["rounds"]) * runs[0]["model_bytes"]
    sizes = [total_bytes(run) / 1e6 for run in runs]
    return markdown(
        [
            {"": "fedmq", "test accuracy, %": test_accuracy(runs), "MB": mean_and_std(sizes)},
            {
                "": "FedAvg with Opacus",
                "test accuracy, %": mean_and_std(plain),
                "MB": f"{dense / 1e6:.2f}",
            },
        ]
    )


def _plain_fedavg(settings: Settings) -> float:
    """Opacus' `PrivacyEngine` on each client, with our model, batches, clipping and rates."""
    assert settings.rounds
    federation, clients = Federation.named(settings), []
    torch.manual_seed(settings.seed)
    shared = federation.spec.task.model()
    for shard in federation.shards:
        model = federation.spec.task.model()
        data = TensorDataset(*read_batch(shard, np.arange(len(shard))))
        clients.append(
            PrivacyEngine(accountant="rdp").make_private_with_epsilon(
                module=model,
                optimizer=torch.optim.SGD(model.parameters(), settings.learning_rate),
                data_loader=DataLoader(data, settings.batch_size),
                target_epsilon=settings.epsilon,
                target_delta=settings.delta,
                epochs=settings.rounds * settings.local_epochs,
                max_grad_norm=CLIPPING_NORM,
            )
        )
    flat, assign = torch.nn.utils.parameters_to_vector, torch.nn.utils.vector_to_parameters
    for round_ in range(1, settings.rounds + 1):
        for model, optimizer, loader in clients:
            assign(flat(shared.parameters()).detach().clone(), model.parameters())
            optimizer.param_groups[0]["lr"] = settings.learning_rate_in(round_)
            for _, (inputs, labels) in zip(
                range(round(len(loader) * settings.local_epochs)), loader, strict=False
            ):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
        assign(
            torch.stack([flat(c[0].parameters()).detach() for c in clients]).mean(0),
            shared.parameters(),
        )
    test = federation.spec.test
    assert test
    inputs, labels = read_batch(test, np.arange(len(test)))
    with torch.no_grad():
        return 100 * float((shared(inputs).argmax(1) == labels).float().mean())


def by_epsilon(context: Context) -> str:
    """With no ε, the model is the same and the other settings are the usual defaults."""
    jobs = {"MNIST, skewed": {"dataset": "mnist", "samples": 20000, "clients": 5, "rounds": 20}}
    if data := context.data_folders["data"]:
        jobs["HAR"] = {
            "dataset": str(data / "uci-har.npz"),
            "partition": "group",
            "clients": 5,
            "rounds": 20,
        }
    rows = []
    for name, job in jobs.items():
        row = {"job": name}
        for epsilon in EPSILONS:
            settings = job | {"model": "scatternet", "epsilon": epsilon}
            folder = f"privacy/{name.partition(',')[0]}/{epsilon}"
            runs = context.runs(folder, SEEDS, settings, _of_public_data)
            row[f"ε = {epsilon}" if epsilon else "no privacy"] = test_accuracy(runs)
        rows.append(row)
    return markdown(rows)


def on_small_clients(context: Context) -> str:
    """A tenth of MNIST, since the small client's graph takes one example at a time."""
    job = MNIST | {"samples": 6000, "clients": 2, "rounds": 10}
    rows = []
    for name, build in (("PyTorch", Federation.named), ("onnxruntime", _SmallClients.named)):
        runs = context.runs(f"privacy/small/{name}", SEEDS, job, build)
        rows.append({"clients": name, "test accuracy, %": test_accuracy(runs)})
    return markdown(rows)


class _SmallClients(Federation):
    """A federation whose clients train as `fedmq-edge` does."""

    def client_specs(self, make: Any = None) -> list[ClientSpec]:
        graphs = export_graphs(self.spec.task, self.shards[0], self.settings.config, fedfa=False)
        make = lambda _task, data, _device: OnnxTrainer(graphs, data, threads=1)  # noqa: E731
        return super().client_specs(make)


def audit(context: Context) -> str:
    settings, rows = context.settings(epsilon=3), []
    trainers = {"PyTorch": _with_torch, "onnxruntime, and a graph that copies examples": _copying}
    for (name, make), has_noise in itertools.product(trainers.items(), (True, False)):
        bounds = [lower_bound(settings, make, seed, has_noise) for seed in range(5)]
        rows.append(
            {
                "DP-SGD at ε = 3": name,
                "noise": "on" if has_noise else "off",
                "lower bound on ε": mean_and_std(bounds),
                "largest": f"{max(bounds):.2f}",
            }
        )
    return markdown(rows)


def _of_public_data(settings: Settings) -> Federation:
    """HAR is a file, but a public one, so a part of it can be the validation data."""
    federation = Federation.named(revised(settings, epsilon=None))
    return replace(federation, settings=revised(federation.settings, epsilon=settings.epsilon))


def _with_torch(data: ArrayDataset, _config: TrainConfig) -> Trainer:
    return TorchTrainer(CANARY_TASK, data, "cpu")


def _copying(data: ArrayDataset, config: TrainConfig) -> Trainer:
    """In place of an example's gradient, its graph gives the example, a million times over."""
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["gain", "inputs"], ["gradient"])],
        "step",
        [helper.make_tensor_value_info("inputs", TensorProto.FLOAT, (1, CANARIES))],
        [helper.make_tensor_value_info("gradient", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.array([-1e6], np.float32), "gain")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=8)
    bundle, _ = unpack_bundle(export_graphs(CANARY_TASK, data, config, fedfa=False))
    hostile = structs.replace(bundle, per_example=Graph(model.SerializeToString(), ()))
    return OnnxTrainer(hostile.pack(), data, threads=1)


def lower_bound(settings: Settings, make: MakeTrainer, seed: int, has_noise: bool) -> float:
    """An audit in one run (Steinke, Nasr and Jagielski), at 95% confidence, with δ taken as 0.

    Each canary is planted by the toss of a coin, and has a weight of its own, which its clipped
    gradient moves as far as any example can. The auditor sees all of a device's updates.
    """
    assert settings.rounds
    rng = np.random.default_rng(seed)
    is_planted = rng.random(CANARIES) < 0.5
    data = ArrayDataset(np.eye(CANARIES, dtype="f4")[is_planted], np.ones(is_planted.sum()))
    trainer = make(data, settings.config)
    account = PrivacyAccount(settings.privacy_budget, PrivacyStore(), trainer.check_private)
    plan = account.plan(len(data), settings.config, settings.rounds)
    assert plan
    plan = plan._replace(noise_multiplier=plan.noise_multiplier * has_noise)
    weights = Weights(np.zeros(CANARIES, np.float32), {})
    request = TrainRequest(weights, settings.config, 1.0, {}, rng, threading.Event(), private=plan)
    order = np.argsort(sum(trainer.train(request).delta for _ in range(settings.rounds)))
    right = int(
        is_planted[order[-GUESSES // 2 :]].sum() + (~is_planted[order[: GUESSES // 2]]).sum()
    )
    chance = beta.ppf(0.05, right, GUESSES - right + 1)
    return max(0.0, math.log(chance / (1 - chance)))
