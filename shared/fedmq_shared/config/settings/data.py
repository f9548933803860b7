"""The settings of the data, and of the model."""

import math
from typing import Annotated, Literal

from pydantic import BeforeValidator

from fedmq_shared.config import specs
from fedmq_shared.config.settings.fields import Group, Location, NameOrPath, Names, Positive, about


class Data(Group):
    """What to learn from, how to read it, and the model to train."""

    title = "Data and model"

    dataset: NameOrPath = about(
        "digits",
        "The data: digits, mnist, fashion-mnist, cifar10, or the path of a table, .npz or folder."
        " Use none for an aggregator that holds no data, or mqtt://host/topic for a client that"
        " collects readings.",
    )
    task: Literal["supervised", "anomaly"] = about(
        "supervised", "anomaly learns normal behaviour without labels, and flags what differs."
    )
    data_dir: Location | None = about(
        None, "The folder that mnist, fashion-mnist or cifar10 is read from, or downloaded into."
    )
    validation: Location | None = about(
        None, "A separate file or folder of validation data, when --dataset is a path."
    )
    samples: Positive | None = about(None, "The most training examples to use, over all clients.")
    partition: specs.Partition = about(
        specs.Partition.parse("dirichlet:0.5"),
        "How the data is split among clients: iid, dirichlet:A, shards:K or group. A table with a"
        " device column is split by group.",
    )
    test_groups: Names = about((), "Groups, as A,B, kept out of training and used as test data.")
    label: str | None = about(
        None, "A table's label column. By default, the one named label, class or target."
    )
    label_kind: Literal["class", "number"] | None = about(
        None,
        "Whether labels are classes, or numbers for a regression. By default, their values decide.",
    )
    classes: Names = about(
        (), "Further class names, as A,B, of which this side's data has no example."
    )
    group: str | None = about(None, "A table's device column; each device becomes a client.")
    features: Names = about(
        (),
        "A table's input columns, as A,B. A column of a few words is a category. By default, all"
        " that hold measurements.",
    )
    decimal: Literal["point", "comma"] | None = about(None, "A table's decimal mark, if unclear.")
    dates: Literal["day-first", "month-first", "year-first"] | None = about(
        None, "How a table writes a date such as 03/01/26, if unclear."
    )
    missing: Annotated[tuple[str, ...], BeforeValidator(specs.texts)] = about(
        (), "A value that means no reading in a table, such as -200. Repeat the flag for several."
    )
    header: bool = about(
        True, "Whether a table names its columns. If not, they are column 1, column 2 and so on."
    )
    window: Positive | None = about(
        None, "Make an example of this many consecutive rows of a table, with the last row's label."
    )
    stride: Positive | None = about(
        None,
        "Rows from the start of one window to the next. By default, about a quarter of --window.",
    )
    horizon: Positive | None = about(
        None, "Forecast the label this many steps after the window. Its past values are inputs."
    )
    image_size: Positive | None = about(
        None,
        "Resize a folder's images to this many pixels a side. By default, they keep their size if"
        " it is at most 128, and otherwise get 64.",
        le=2048,
    )
    model: NameOrPath = about(
        "cnn",
        "The model: mlp, cnn, compact, compact-mirror, scatternet, autoencoder, a torchvision name,"
        " package.module:factory or file.py:factory. A client that names none takes the run's.",
    )
    weights: Location | None = about(
        None, "A .safetensors file to start from. A run's model brings its scaling."
    )
    trainable: Names = about((), "Train only these layers, as A,B, and freeze the rest.")

    @property
    def has_windows(self) -> bool:
        """Whether an example is made of several rows of a table."""
        return bool(self.window or self.horizon)

    @property
    def window_stride(self) -> int:
        """Rows between windows. A forecast's default does not keep to the same hours each day."""
        stride = max(1, (self.window or 1) // 4)
        while self.horizon and math.gcd(stride, 24) > 1:
            stride -= 1
        return self.stride or stride

    @property
    def window_overlap(self) -> int:
        """How many of the following examples share a row with an example."""
        return ((self.window or 1) - 1 + (self.horizon or 0)) // self.window_stride
