import pytest

from selfspec.data import open_prompts
from selfspec.errors import SelfSpecError


@pytest.fixture
def save(tmp_path):
    """Write text or bytes exactly as given, and return the path as a user would type it."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture
def texts():
    """The last user turn of every prompt in a source."""
    return lambda source, **options: [prompt.messages[-1]["content"] for prompt in open_prompts(source, **options)]


@pytest.fixture
def refusal():
    """The message with which a source is refused on opening."""

    def refusal(source, **options):
        with pytest.raises(SelfSpecError) as caught:
            open_prompts(source, **options)
        return str(caught.value)

    return refusal
