import numpy as np

from fedmq_shared.storage.tensor_files import read_tensors, write_tensors


def test_one_flipped_bit_in_a_tensor_file_is_noticed(tmp_path):
    path = tmp_path / "a.safetensors"
    write_tensors(path, {"w": np.arange(6.0).reshape(2, 3).T, "count": np.array(7)})
    assert read_tensors(path)["w"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert read_tensors(path)["count"].shape == ()
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert read_tensors(path) is None
