import pytest

from kit.studies import bias
from tests import tiny


@pytest.fixture(scope="session")
def questions():
    return bias.load_questions()


@pytest.fixture(params=["gpt2", "llama"])
def chat_lm(request):
    return tiny.load(request.param, max_position_embeddings=2048)
