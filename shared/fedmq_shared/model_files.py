"""The files from which a trained model can be built again, in a run's or a client's folder."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedmq_shared.config import stored
from fedmq_shared.config.settings import Settings
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError, PeerError
from fedmq_shared.schema import Schema
from fedmq_shared.storage.durable import remove, replacing
from fedmq_shared.storage.tensor_files import read_notes, read_tensors, write_tensors
from fedmq_shared.tensors.layout import Layout, Weights
from fedmq_shared.tensors.packing import Tensors

log = logging.getLogger("fedmq")

MODEL_FILE = "model.safetensors"
GRAPH_FILE = "graph.onnx"
SCHEMA_FILE = "schema.json"
SETTINGS_FILE = stored.FILE
DESCRIBING_FILES = (GRAPH_FILE, SCHEMA_FILE, SETTINGS_FILE)


class StoredModel(NamedTuple):
    """A folder's weights, with the schema and the threshold that go with them."""

    tensors: Tensors
    schema: Schema
    round: int | None


def save_model(
    folder: Path,
    layout: Layout,
    weights: Weights,
    name: str = MODEL_FILE,
    *,
    run: bytes = b"",
    round_: int | None = None,
    threshold: float | None = None,
) -> str:
    """Write `weights` as `load_state_dict` takes them. Returns their digest.

    A client's folder sees many runs, so its model names its `run`. A detector's `threshold` is in
    the same file, so that the two are replaced in one step.
    """
    folder.mkdir(parents=True, exist_ok=True)
    facts = {"run": run.hex() or None, "round": round_, "threshold": threshold}
    notes = {key: str(value) for key, value in facts.items() if value is not None}
    return write_tensors(folder / name, layout.tensors_of(weights), notes=notes)


def load_weights(folder: Path) -> tuple[Tensors, Mapping[str, str]]:
    """A folder's weights, and their notes."""
    file = folder / MODEL_FILE
    for _ in range(2):  # a running client may replace the file between the two readings
        notes = read_notes(file)
        if (tensors := read_tensors(file, notes.get("digest"))) is not None:
            return tensors, notes
    if file.exists():
        raise InputError(f"{file} is damaged. Resume the run to write it again.")
    raise InputError(
        f"{folder} holds no trained model. Name the --out folder of a run, "
        "or of a client with --final-model or --predictions."
    )


def load_model(folder: Path) -> StoredModel:
    """The model of a command-line run or client."""
    (tensors, notes), schema = load_weights(folder), load_schema(folder)
    if schema is None:
        raise InputError(
            f"{folder} was trained from Python, so only that program knows its model and data. "
            "Use fedmq.load(folder, task) there."
        )
    try:
        if "threshold" in notes:
            schema = schema.model_copy(update={"threshold": float(notes["threshold"])})
        return StoredModel(tensors, schema, int(notes["round"]) if "round" in notes else None)
    except ValueError:
        raise InputError(f"{folder / MODEL_FILE} is damaged. Restore it from a copy.") from None


def run_of_model(folder: Path) -> bytes | None:
    """The run that the model in a client's folder names, if it names one."""
    run = read_notes(folder / MODEL_FILE).get("run")
    return bytes.fromhex(run) if run else None


def check_replaceable(folder: Path) -> None:
    """Refuse to keep a model in a client's folder where it would write over the user's files."""
    with suppress(InputError):
        if stored.is_stored(read_toml(folder / SETTINGS_FILE)):  # written first, and removed last
            return
    is_our_model = "digest" in read_notes(folder / MODEL_FILE)
    for name in DESCRIBING_FILES if is_our_model else (*DESCRIBING_FILES, MODEL_FILE):
        if (folder / name).exists():
            raise InputError(
                f"Keeping the model in {folder} would write over its {name}. Move that file, or "
                "choose another --out."
            )


def remove_model(folder: Path) -> None:
    """Remove the weights, and then the files that describe them."""
    for name in (MODEL_FILE, *DESCRIBING_FILES):
        remove(folder / name)


def save_graph(folder: Path, graph: bytes | None) -> None:
    """Write the graph of a user's own model. With none, remove any that other code left."""
    if graph is None:
        remove(folder / GRAPH_FILE)
        return
    with replacing(folder / GRAPH_FILE) as stream:
        stream.write(graph)


def save_description(folder: Path, settings: Settings, schema: Schema | None) -> None:
    """Write the settings, and the schema unless the model and data came from Python."""
    stored.save_settings(folder, settings, names_data=schema is not None)
    if schema:
        save_schema(folder, schema)


def save_schema(folder: Path, schema: Schema) -> None:
    with replacing(folder / SCHEMA_FILE) as stream:
        stream.write(schema.pack())


def load_schema(folder: Path | None) -> Schema | None:
    """The schema stored in `folder`, or None if there is none."""
    if folder is None or not (file := folder / SCHEMA_FILE).is_file():
        return None
    try:
        return Schema.unpack(file.read_bytes())
    except (PeerError, OSError) as error:
        raise InputError(f"Cannot read {file}: {error}. Restore it from a copy.") from None


def with_scaling_of(weights: Path | None, schema: Schema) -> Schema:
    """The schema with the scaling that `weights` were trained with, if they are a run's."""
    if weights is None:
        return schema
    if exported := read_notes(weights).get("fedmq"):
        try:
            return _rescaled(schema, Schema.unpack(exported.encode()), weights)
        except PeerError as error:
            raise InputError(f"Cannot read {weights}: {error}. Export it again.") from None
    theirs = load_schema(weights.parent) if weights.name == MODEL_FILE else None
    return _rescaled(schema, theirs, weights) if theirs else schema


def _rescaled(schema: Schema, theirs: Schema, weights: Path) -> Schema:
    is_alike = (theirs.kind, theirs.shape[0]) == (schema.kind, schema.shape[0])
    if not is_alike or None in theirs.places_in(schema.columns):
        log.warning("%s was trained on other inputs, so their scaling is not taken over.", weights)
        return schema
    keys = ["columns", "mean", "spread", "is_scaled"]
    if (theirs.label, theirs.horizon) == (schema.label, schema.horizon) and not schema.classes:
        keys += ["label_mean", "label_spread", "change"]
    return schema.model_copy(update={key: getattr(theirs, key) for key in keys})
