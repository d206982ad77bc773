import threading

import pytest
from huggingface_hub import constants

from tests.checkpoint.stand_in import Hub
from tests.tiny import make_checkpoint


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(make_checkpoint(tmp_path / "remote", generation_config={"eos_token_id": 258}))
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()
