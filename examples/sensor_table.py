"""A sensor table from CSV to ONNX: made-up logs of four fans, some with a worn bearing."""

import subprocess
import sys

import numpy as np
import onnxruntime

rng = np.random.default_rng(0)
with open("fans.csv", "w") as log:
    print("time,fan,vibration,temperature,state", file=log)
    for fan in ("north", "south", "east", "west"):
        for second in range(2000):
            worn = second // 250 % 2
            vibration, temperature = rng.normal([0, 40 + worn], [1 + 2 * worn, 2])
            state = "worn" if worn else "sound"
            print(f"{second},{fan},{vibration:.2f},{temperature:.1f},{state}", file=log)

for command in (
    "simulate --dataset fans.csv --label state --group fan --window 16 --out runs/fans",
    "export runs/fans --out fans.onnx",
):
    subprocess.run([sys.executable, "-m", "fedmq", *command.split()], check=True)

# The model takes raw readings, as batch × columns × window: the scaling is part of it.
window = rng.normal([[0], [41]], [[3], [2]], (1, 2, 16)).astype(np.float32)
(logits,) = onnxruntime.InferenceSession("fans.onnx").run(None, {"inputs": window})
print("A shaking fan is", ["sound", "worn"][logits.argmax()])
