"""A task's training and evaluation steps as pure functions, named as in the device's bundle."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fedmq_aggregator.graphs.tracing import Named
from fedmq_shared.torch.fedfa.alignment import LOSS_WEIGHT, soft_histogram, symmetric_kl
from fedmq_shared.torch.fedfa.redraw import Redraw, moments_of
from fedmq_shared.torch.fedfa.stages import Stage, after_stages
from fedmq_shared.torch.model import TorchModel
from fedmq_shared.torch.modes import train_mode
from fedmq_shared.torch.nested import main_output


def evaluation_step(network: TorchModel, given: Named) -> Named:
    def evaluate() -> Named:
        outputs = network.outputs(given["inputs"])
        loss = network.loss(outputs, given["labels"])
        return {"outputs": main_output(outputs), "loss": loss.float().reshape(())}

    network.module.eval()
    with torch.no_grad():
        return _call_with(network, _tensors_in(network, given), evaluate)


def training_step(network: TorchModel, stages: Sequence[Stage], given: Named) -> Named:
    """The gradient and the new buffers; with FedFA if there are `stages`."""
    tensors, results = _tensors_in(network, given), {}
    trained = [tensors[name].requires_grad_() for name in network.layout.spans]

    def augment(index: int, features: Tensor) -> Tensor:
        settings = (given[f"{name}/{index}"] for name in ("redraw", "means", "divisor"))
        moments = moments_of(features, torch)
        results[f"moments/{index}"] = moments.mean(0)
        redrawn: Tensor = Redraw.apply(features, moments, *settings)
        if "target" in given and index == len(stages) - 1:
            results["histogram"] = soft_histogram(redrawn)
        return redrawn

    def differentiate() -> Named:
        with after_stages(stages, augment):
            outputs = network.outputs(given["inputs"])
        if "offset" in given:
            outputs = outputs + given["offset"]
        loss = network.loss(outputs, given["labels"])
        if "histogram" in results:
            distance = symmetric_kl(results["histogram"], given["target"])
            loss = loss + LOSS_WEIGHT * given["aligned"] * distance
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
        return {"gradient": torch.cat([gradient.flatten() for gradient in gradients])}

    train_mode(network.module)
    with torch.enable_grad():
        results |= _call_with(network, tensors, differentiate)
    buffers = (slot.name for slot in network.layout.slots.values() if slot.part == "buffer")
    results |= {f"buffer/{name}": tensors[name] for name in buffers}
    return {name: tensor.detach() for name, tensor in results.items()}


def _tensors_in(network: TorchModel, given: Named) -> Named:
    return {name: given[f"tensor/{name}"] for name in network.layout.slots}


class _Holder(nn.Module):
    """Lets `functional_call` keep a model's tensors replaced for the length of any call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Named]) -> Named:
        return call()


def _call_with(network: TorchModel, tensors: Named, call: Callable[[], Named]) -> Named:
    replaced = {f"model.{name}": tensor for name, tensor in tensors.items()}
    results: Named = torch.func.functional_call(_Holder(network.module), replaced, (call,))
    return results
