"""Names the cause of a failed load or upload, and never a secret."""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError

from selfspec.errors import SelfSpecError, first_line

LOG_IN = "run `hf auth login` or set HF_TOKEN"
SECRETS = re.compile(r"(?<=Bearer )[^'\"]+|\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")  # the last is a mirror's login


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except SelfSpecError:
        raise
    except struct.error as error:
        raise SelfSpecError(f"The GGUF file in {name} is damaged or cut short. Download it again.") from error
    except Exception as error:
        if not (isinstance(error, OSError | ValueError | SafetensorError | ImportError) or is_outage(error)):
            raise
        fail(_explain(name, error), error)


def fail(message: str, error: BaseException) -> NoReturn:
    """A traceback prints the causes too, so they are left off if they hold a secret."""
    is_secret = any(SECRETS.search(str(cause)) for cause in _causes(error))
    raise SelfSpecError(SECRETS.sub("***", message)) from None if is_secret else error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__  # transformers raises some of its own without `from`


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def is_timeout(error: BaseException) -> bool:
    return any("Timeout" in type(cause).__name__ for cause in _causes(error))


def is_outage(error: BaseException) -> bool:
    """A busy or broken server, a lost connection, or a download that ended early."""
    for cause in _causes(error):
        if status := _status(cause):
            return status >= 500 or status in (408, 429)
        if type(cause).__module__.startswith("http") or "Consistency check failed" in str(cause):
            return True
    return is_timeout(error)


def short_cause(error: BaseException) -> str:
    status = next(filter(None, map(_status, _causes(error))), None)
    return f"it answered {status}" if status else SECRETS.sub("***", first_line([*_causes(error)][-1]))


def _explain(name: str, error: BaseException) -> str:
    if any("Illegal header value" in str(cause) for cause in _causes(error)):
        return f"Your Hugging Face token holds a line break or a space. Mend it, or {LOG_IN}."
    if is_outage(error):
        return (
            f"The Hub is unavailable, or the connection was lost, while loading {name} ({short_cause(error)}). "
            "Try again later."
        )
    error = next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError | HFValidationError)), error)
    if isinstance(error, HfHubHTTPError):
        return _explain_refusal(name, error)
    if isinstance(error, HFValidationError):
        return f"{name} is neither a folder nor a Hub id of the form owner/name. Check the spelling."
    if "`trust_remote_code=True`" in str(error):  # on a later line
        return f"{name} brings Python code of its own. Read it, and if you trust it, add trust_remote_code=True."
    return f"Cannot load {name}: {first_line(error)}"


def _explain_refusal(name: str, error: HfHubHTTPError) -> str:
    status, said = _status(error), error.response.headers.get("X-Error-Message") or ""
    if status == 401 and re.search("expired|invalid (credentials|user token|token)", said, re.IGNORECASE):
        return f"The Hub rejects your token as expired or invalid, so {name} is out of reach. For a new one, {LOG_IN}."
    if status == 403 and ("fine-grained" in said or ("permission" in said and not isinstance(error, GatedRepoError))):
        return f"Your token lacks the permission to read {name} ({said}). Grant it in the token's settings on the Hub."
    if isinstance(error, GatedRepoError):
        return f"{name} is gated. Accept its terms on huggingface.co, then {LOG_IN}."
    if isinstance(error, DisabledRepoError):
        return f"{name} has been disabled on the Hub. Ask its owner, or use a copy of your own."
    if isinstance(error, RevisionNotFoundError):
        return f"{name} has no such revision. Check the branch, tag or commit."
    path, is_unknown = error.response.url.path, isinstance(error, RepositoryNotFoundError)
    if "/resolve/" in path and status == 404 and not is_unknown:
        return f"The Hub lists {path.rpartition('/')[2]} in {name}, but does not serve it. Check HF_ENDPOINT."
    if is_unknown or status in (401, 404):
        is_doubtful = not (is_unknown or path.endswith("/main"))
        return (
            f"{name} is neither a folder nor a Hub repository that you can read"
            f"{', or it has no such revision' * is_doubtful}. Check the spelling; if it is private or gated, {LOG_IN}."
        )
    if said:
        return f"The Hub refused {name} with status {status}: {said}"
    return (
        f"The request for {name} was refused with status {status}, and not in the Hub's words: a firewall, proxy or "
        "mirror is in the way. Check HTTPS_PROXY and HF_ENDPOINT, or download the model elsewhere and name its folder."
    )
