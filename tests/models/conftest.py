import pytest

from tests.models.hub_stub import HubStub


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of tercel's."""
    monkeypatch.setenv("TERCEL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    """A stub in the hub's place, for this process and its children."""
    import huggingface_hub
    from huggingface_hub import constants

    stub = HubStub()
    stub.user_cache = tmp_path / "hf" / "hub"
    environment = {
        "HF_ENDPOINT": stub.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": str(stub.user_cache),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "hf_stub",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", stub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(stub.user_cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("tercel.models._hub._RETRY_PAUSES_SECONDS", (0, 0))
    huggingface_hub.close_session()
    yield stub
    huggingface_hub.close_session()
    stub.close()
