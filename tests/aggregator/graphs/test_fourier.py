"""Models that take a Fourier transform train on the small client as they do in PyTorch."""

import numpy as np
import pytest
import torch
from support import blobs, request
from torch import fft, nn

from fedmq import Task
from fedmq_aggregator.graphs import ExportError, export_graphs
from fedmq_client.onnx.trainer import OnnxTrainer
from fedmq_client.torch.trainer import TorchTrainer
from fedmq_shared.config.loading import resolve

CONFIG = resolve({"batch_size": 4}).config


def spectrogram(x, *args, **kwargs):
    return torch.stft(x.flatten(1), *args, **kwargs, return_complex=True)


SPECTRA = {
    "magnitudes": lambda x: [
        fft.rfft(x).abs(),
        torch.abs(fft.fft(x, dim=1, norm="ortho")),
        abs(fft.rfft(x, n=20)[..., 1:] / 3).log1p(),
        fft.rfft(0 * x, 5).abs(),
    ],
    "parts": lambda x: [
        torch.view_as_real(fft.fftshift(fft.rfft2(x, norm="forward"))),
        fft.rfft(x).angle(),
        (fft.rfft(x) * fft.rfft(x).conj()).real,
        torch.cat([fft.fftn(x, dim=(1, 2)), x * fft.ifft(x)], 1).transpose(1, 2).imag,
    ],
    "filters": lambda x: [
        fft.irfft(fft.rfft(x) * torch.linspace(1, 0, 7)),
        fft.irfft2(fft.rfft2(x) + 1, s=(2, 11)),
    ],
    "stft": lambda x: [
        spectrogram(x, 8, window=torch.hann_window(8)).abs().pow(2),
        spectrogram(x, 8, 3, 5, torch.ones(5), False, normalized=True, onesided=False).real,
    ],
}


class Spectral(nn.Module):
    """Its first parameter needs the gradient of the transform."""

    def __init__(self, spectra):
        super().__init__()
        self.spectra = spectra
        self.gain = nn.Parameter(torch.ones(1))
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        return self.head(torch.cat([each.flatten(1) for each in self.spectra(self.gain * x)], 1))


def assert_trains_alike(spectra, shape):
    task, data = Task(lambda: Spectral(spectra)), blobs(4, shape=shape)
    bundle = export_graphs(task, data, CONFIG, fedfa=False)
    trainers = OnnxTrainer(bundle, data, threads=1), TorchTrainer(task, data, "cpu")
    weights = trainers[1].initial_weights(0)
    found, expected = (t.train(request(weights, batch_size=4, rate=100.0)).delta for t in trainers)
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())
    np.testing.assert_allclose(*(t.outputs(weights, data) for t in trainers), atol=1e-3)
    return bundle


@pytest.mark.parametrize("name", SPECTRA)
def test_outputs_and_gradients_agree_with_torch(name):
    assert_trains_alike(SPECTRA[name], (2, 12))


def test_the_matrix_of_a_long_transform_is_not_sent():
    assert len(assert_trains_alike(lambda x: [fft.rfft(x).abs()], (1000,))) < 30_000


@pytest.mark.parametrize(
    ("spectra", "cause"),
    [
        (lambda x: [fft.rfft(x).exp().real], "exp on complex numbers"),
        (lambda x: [fft.rfft(x, 5000).real], "over 4,096 points"),
    ],
)
def test_what_a_device_cannot_do_with_a_spectrum_is_named(spectra, cause):
    with pytest.raises(ExportError, match=cause):
        export_graphs(Task(lambda: Spectral(spectra)), blobs(4), CONFIG, fedfa=False)
