import pytest

from fedmq_broker.mqtt.endpoint import Endpoint
from fedmq_shared.errors import InputError


def test_urls():
    assert Endpoint.parse("lab.local") == Endpoint("lab.local", 1883)
    assert Endpoint.parse("mqtts://[::1]") == Endpoint("::1", 8883, tls=True)


def test_a_websocket_url_keeps_its_path_but_never_shows_it():
    assert Endpoint.parse("ws://lab") == Endpoint("lab", 80, websocket_path="/mqtt")
    endpoint = Endpoint.parse("wss://lab/a b?token=s%40cret")
    assert (endpoint.websocket_path, str(endpoint)) == ("/a%20b?token=s%40cret", "wss://lab:443")
    assert endpoint.tls and "cret" not in repr(endpoint)


def test_a_password_is_used_but_never_shown():
    endpoint = Endpoint.parse("mqtt://pi:s%40cret@lab:1884")
    assert (endpoint.password, str(endpoint)) == ("s@cret", "mqtt://lab:1884")
    assert "cret" not in repr(endpoint)


@pytest.mark.parametrize("url", ["http://lab", "mqtt://", "mqtt://lab:port", "mqtt://a..b", None])
def test_a_bad_url_is_refused(url):
    with pytest.raises(InputError, match="mqtt://host:port"):
        Endpoint.parse(url)


def test_a_login_goes_without_tls_only_if_the_url_says_so(tmp_path):
    (tmp_path / "login").write_text("pi:secret")
    for endpoint in (Endpoint.parse("lab", tmp_path), Endpoint.parse("pi:secret@lab")):
        assert (str(endpoint), endpoint.password) == ("mqtts://lab:8883", "secret")
    assert Endpoint.parse("lab:1883", tmp_path).tls and Endpoint.parse("token@lab:1883").tls
    assert not Endpoint.parse("mqtt://lab", tmp_path).tls


@pytest.mark.parametrize("file", ["ca.crt", "device.crt"])
def test_a_certificate_is_never_left_unused(tmp_path, file):
    (tmp_path / "login").write_text("pi:secret")
    (tmp_path / file).touch()
    with pytest.raises(InputError, match="is for TLS"):
        Endpoint.parse("mqtt://lab", tmp_path)
