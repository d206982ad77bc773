import pytest

from tests.server.harness import EOS, serve
from tests.tiny import make_checkpoint


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """`tiny_target` with an EOS token."""
    return make_checkpoint(tmp_path_factory.mktemp("chat"), generation_config={"eos_token_id": EOS})


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """`chat_model` with room for a reply that, slowed down, outlasts any test."""
    return make_checkpoint(
        tmp_path_factory.mktemp("long"),
        generation_config={"eos_token_id": EOS},
        max_position_embeddings=32768,
    )


@pytest.fixture(scope="session")
def server(tmp_path_factory, chat_model, tiny_draft):
    """Always drafts."""
    flags = ["--draft", tiny_draft, "--draft", "lookup", "--gamma", 3]
    with serve(tmp_path_factory.mktemp("server"), chat_model, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def plain(tmp_path_factory, chat_model):
    """Drafts nothing and reuses nothing, so its replies are the reference. It asks for a key."""
    flags = ["--draft", "none", "--no-share-prefixes", "--cors-origin", "http://localhost:3000"]
    with serve(tmp_path_factory.mktemp("plain"), chat_model, *flags, key="sesame") as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory, agent):
    """Writes the replies in `tests.chat.agent`, with the default drafters. It asks for a key."""
    with serve(tmp_path_factory.mktemp("agent_server"), agent, key="sesame") as server:
        yield server
