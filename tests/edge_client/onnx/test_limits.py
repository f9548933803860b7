"""A device refuses graphs that are forbidden or too large, and lives."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import zstandard
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper
from support import LINEAR, blobs, request

from fedmq_aggregator.graphs import export_graphs
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_shared.errors import OutOfMemory, PeerError
from fedmq_shared.graphs import memory
from fedmq_shared.graphs.bundle import Graph, Noise, unpack_bundle
from fedmq_shared.graphs.inspection import MAX_NODES, OPERATORS, inspect_graph
from fedmq_shared.tensors.layout import Layout, Slot, Weights

DATA, WEIGHTS = blobs(32), Weights(np.zeros(21, np.float32), {})


@pytest.fixture(scope="module")
def bundle():
    return unpack_bundle(export_graphs(LINEAR, DATA, request(WEIGHTS).config, fedfa=False))[0]


def edited(bundle, edit):
    model = onnx.load_from_string(bundle.training.onnx)
    edit(model)
    return replace(bundle, training=Graph(model.SerializeToString(), ())).pack()


def with_node(operator, **attributes):
    node = helper.make_node(operator, ["inputs"], ["more"], **attributes)
    return lambda model: model.graph.node.append(node)


def with_external_data(model):
    model.graph.initializer[0].data_location = TensorProto.EXTERNAL
    model.graph.initializer[0].external_data.add(key="location", value="weights.bin")


def with_intermediate(size):
    """The gradient gains a sum of `size` zeros, which the graph declares no shape for."""

    def edit(model):
        constants = {"zero": np.float32([0]), "size": np.array([size])}
        model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in constants.items())
        next(node for node in model.graph.node if "gradient" in node.output).output[0] = "true"
        model.graph.node.extend(
            [
                helper.make_node("Expand", ["zero", "size"], ["zeros"]),
                helper.make_node("ReduceSum", ["zeros"], ["sum"]),
                helper.make_node("Add", ["true", "sum"], ["gradient"]),
            ]
        )

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (with_node("Loop"), "the operator 'Loop'"),
        (with_node("Relu", domain="com.microsoft"), "another domain"),
        (with_node("Relu", body=helper.make_graph([], "body", [], [])), "a subgraph"),
        (with_node("Cast", to=TensorProto.STRING), "element type 8"),
        (with_external_data, "external data"),
        (lambda model: model.functions.add(name="Relu"), "functions"),
        (lambda model: model.graph.sparse_initializer.add(), "field 15 of ONNX's graph"),
        (lambda model: model.opset_import.add(version=1), "operator set 1"),
        (lambda model: model.graph.node.extend([onnx.NodeProto()] * MAX_NODES), "20,000 nodes"),
    ],
)
def test_a_forbidden_graph_is_refused_with_the_cause(bundle, edit, cause):
    with pytest.raises(PeerError, match=cause):
        OnnxTrainer(edited(bundle, edit), DATA, threads=1)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (bytes(2**22 + 1), "over 4 MiB"),
        (zstandard.compress(bytes(2**24 + 1)), "over 16 MiB"),
        (b"text", "decompressed"),
        (zstandard.compress(b"\x81\xa6format\x02"), "missing required field"),
        (zstandard.compress(b"\x81\xa6format\x03"), "upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_bundle_is_refused(payload, cause):
    with pytest.raises(PeerError, match=cause):
        OnnxTrainer(payload, DATA, threads=1)


def test_a_damaged_graph_is_refused_or_read_as_protobuf_reads_it(bundle):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(bundle.training.onnx)
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        try:
            nodes = inspect_graph(bytes(damaged))
        except PeerError:
            refused += 1
        else:
            graph = onnx.load_from_string(bytes(damaged)).graph
            assert len(graph.node) == nodes and {node.op_type for node in graph.node} <= OPERATORS
    assert 0 < refused < 300


def test_a_graph_that_gives_the_wrong_thing_is_refused(bundle):
    trainer = OnnxTrainer(replace(bundle, training=bundle.evaluation).pack(), DATA, threads=1)
    with pytest.raises(PeerError, match="no gradient"):
        trainer.train(request(WEIGHTS))


def test_a_huge_step_is_refused_and_the_trainer_lives(bundle):
    huge_noise = Graph(bundle.training.onnx, (Noise("normal", (2**25, 2**25)),))
    for payload in (
        edited(bundle, with_intermediate(2**50)),
        replace(bundle, training=huge_noise).pack(),
    ):
        trainer = OnnxTrainer(payload, DATA, threads=1)
        with pytest.raises(OutOfMemory, match="Lower --batch-size"):
            trainer.train(request(WEIGHTS))
        assert trainer.evaluate(WEIGHTS, DATA).loss == pytest.approx(np.log(3))


def test_a_huge_model_is_refused_before_it_is_downloaded(bundle):
    layout = Layout([Slot("weight", "float32", (2**50,), "trained")]).pack()
    with pytest.raises(OutOfMemory):
        OnnxTrainer(replace(bundle, layout=layout).pack(), DATA, threads=1)


def test_a_step_must_fit_the_cgroup_as_it_is_now(bundle, tmp_path, monkeypatch):
    (tmp_path / "own").write_text("0::/fedmq.slice/edge.service\n")
    (group := tmp_path / "fedmq.slice").joinpath("edge.service").mkdir(parents=True)
    (group / "edge.service/memory.max").write_text("max\n")
    (group / "memory.max").write_text(f"{256 * 2**20}\n")
    (group / "memory.current").write_text(f"{200 * 2**20}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    trainer = OnnxTrainer(edited(bundle, with_intermediate(2**24)), DATA, threads=1)  # 64 MiB
    with pytest.raises(OutOfMemory, match="44 MiB"):
        trainer.train(request(WEIGHTS))
    (group / "memory.stat").write_text(f"anon 1\ninactive_file {100 * 2**20}\n")
    assert trainer.train(request(WEIGHTS)).delta.any()


DEVICE = """
import resource, sys, threading
import numpy as np, psutil
from fedmq_client.interfaces import TrainRequest
from fedmq_shared.errors import OutOfMemory
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.protocol.messages import TrainConfig
from fedmq_shared.tensors.layout import Weights

cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
data = ArrayDataset(np.ones((32, 6)), np.zeros(32, int))
for file in sys.argv[1:]:
    trainer = OnnxTrainer(open(file, "rb").read(), data, threads=1)
    weights, rng = Weights(np.zeros(21, "f4"), {}), np.random.default_rng(0)
    try:
        trainer.train(TrainRequest(weights, CONFIG, 0.1, {}, rng, threading.Event()))
        print("trained")
    except OutOfMemory:
        print("refused")
print(*{"torch", "onnx", "google"} & sys.modules.keys())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_process_without_torch_lives_under_a_cap_on_its_address_space(bundle, tmp_path):
    files = [tmp_path / "large", tmp_path / "small"]
    for file, size in zip(files, (2**27, 2**20), strict=True):
        file.write_bytes(edited(bundle, with_intermediate(size)))
    program = DEVICE.replace("CONFIG", repr(request(WEIGHTS).config))
    done = subprocess.run([sys.executable, "-c", program, *files], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["refused", "trained"], "")
