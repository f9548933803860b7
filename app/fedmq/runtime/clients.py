"""Runs a PyTorch client: on the model and data that settings name, or that a program gives."""

from functools import partial
from pathlib import Path

from fedmq.models.registry import is_own_code, named_task
from fedmq.models.saved import load_predictor
from fedmq_client.runtime import joining
from fedmq_client.runtime.app import drive_client, open_device
from fedmq_client.runtime.equipment import equip
from fedmq_client.runtime.final_model import FinalModelKeeper, MakeGraph
from fedmq_client.runtime.predicting import load_graph
from fedmq_client.runtime.profiles import profile_of
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.settings import Settings
from fedmq_shared.dataset import Dataset
from fedmq_shared.errors import InputError
from fedmq_shared.model_files import GRAPH_FILE
from fedmq_shared.prediction.predictor import Predictor
from fedmq_shared.schema import Schema
from fedmq_shared.tensors.packing import Tensors
from fedmq_shared.torch.model import Module, TorchModel
from fedmq_shared.torch.process import use_threads
from fedmq_shared.torch.task import Task
from fedmq_shared.user_code.importing import Objects


def join(settings: Settings) -> None:
    """Take part as `fedmq client` does."""
    joining.join(settings, _named_trainer, partial(_predictor, settings))


def _predictor(settings: Settings, folder: Path) -> Predictor:
    """A model with no graph runs on PyTorch, and its code is only ever the owner's --model."""
    if (folder / GRAPH_FILE).is_file():
        return load_graph(folder)
    return load_predictor(folder, settings.model if is_own_code(settings.model) else None)


def _named_trainer(
    settings: Settings, schema: Schema | None, data: Dataset
) -> tuple[TorchTrainer, MakeGraph]:
    if settings.threads:
        use_threads(settings.threads)
    task = named_task(settings, schema)

    def make_graph(tensors: Tensors) -> bytes | None:
        if not (schema and (settings.predictions or is_own_code(settings.model))):
            return None
        from fedmq.models.exporting.storing import checked_graph

        return checked_graph(task.model, schema, tensors)

    return TorchTrainer(task, data, settings.device), make_graph


def take_part(
    task: Task, data: Dataset, settings: Settings, objects: Objects, test: Dataset | None = None
) -> Module | None:
    """Returns the final model, if it came. With `stay`, it never returns."""
    if settings.predictions:
        raise InputError("Predictions follow a file or a topic. Use `fedmq client --dataset`.")
    if settings.threads:
        use_threads(settings.threads)
    with open_device(settings) as (settings, verifier):
        while True:
            trainer = TorchTrainer(task, data, settings.device)
            keeper = FinalModelKeeper(trainer.layout, settings.out, (settings, None))
            profile, holdout = profile_of(settings), settings.holdout
            equipment = equip(trainer, data, profile, settings, holdout=holdout, keep=keeper)
            if test:
                equipment.learner.test_on(test)
            drive_client(equipment, settings, verifier, objects=objects)
            if not settings.stay:
                break
    if keeper.weights is None:
        return None
    network = TorchModel(task, 0, settings.device, data)
    network.load(keeper.weights)
    return network.module.eval()
