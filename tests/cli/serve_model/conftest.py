import pytest

from tests.cli.serve_model.support import Endpoint
from tests.support.model_server import save_chat_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def endpoint(folder):
    """Tests that share it keep apart by their salts."""
    with Endpoint(folder, prefill_chunk_tokens=8) as endpoint:
        yield endpoint
