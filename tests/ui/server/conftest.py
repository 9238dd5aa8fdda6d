import pytest
from gradio_client import Client

from tests.serving import serving
from tests.support import write_settings


@pytest.fixture(scope="package")
def server(tiny_model, tmp_path_factory):
    """Four tiny models under their families' names, with small limits."""
    folder = tmp_path_factory.mktemp("server")
    models = [{"name": name, "id": tiny_model(name)} for name in ("qwen3_vl", "molmo2", "idefics3", "isaac")]
    settings = write_settings(
        folder / "settings.toml", *models, max_queue=2, max_running=1, max_file_mb=2, max_attachments=3
    )
    with serving(folder / "log", "--settings", settings, HF_HUB_OFFLINE="1") as address:
        yield address


@pytest.fixture
def connect():
    clients = []

    def connect(address, **options):
        clients.append(Client(address, verbose=False, analytics_enabled=False, **options))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def client(connect, server):
    return connect(server)
