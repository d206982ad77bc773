"""The failures of huggingface_hub, each as one line with its cause and remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from forerun.errors import ForerunError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"
_OR_FOLDER = "or give a folder that holds the model"


@contextmanager
def explained(model: str, subject: str, cache: Path) -> Iterator[None]:
    """`subject` is what is being fetched: the model, or one of its files."""
    try:
        yield
    except Exception as error:  # each HTTP and Xet client has exceptions of its own
        raise ForerunError(_explain(error, model, subject, cache)) from error


def _explain(error: BaseException, model: str, subject: str, cache: Path) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # what a download makes of most causes
        error = error.__cause__ or error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, {_OR_FOLDER}."
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return (
            f"Cannot save {subject} in {cache}: {error.strerror}. Free some space, or set HF_HOME "
            "to a folder that you can write to."
        )
    unknown = (
        f"{model} is neither a folder nor a model on the Hugging Face hub. Check the spelling; for "
        f"a private model, {_LOG_IN}."
    )
    if isinstance(error, errors.HFValidationError):
        return unknown
    if not isinstance(error, errors.HfHubHTTPError):
        cause = str(error).strip().partition("\n")[0][:160] or type(error).__name__
        return (
            f"Cannot download {subject} ({cause}). Check the network and try again, {_OR_FOLDER}."
        )

    status = error.response.status_code
    said = f"{status} {error.server_message!r:.160}" if error.server_message else status
    failure = f"Cannot download {subject}: the hub answered {said}"
    # The hub also answers 401 for a model that is missing or gated, but only without a token.
    if status == HTTPStatus.UNAUTHORIZED and "authorization" in error.response.request.headers:
        return f"{failure}, so the token is wrong or has expired. With a new one, {_LOG_IN}."
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated. Accept its terms on its Hugging Face page, then {_LOG_IN}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return unknown
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"The cache holds part of a commit of {model} that the hub no longer has. To move to "
            f"the newest, run `hf download {model} config.json`."
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{failure}, so access is denied. With a token that may read the model, {_LOG_IN}."
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return f"{failure}, so its rate limit is reached. Wait a few minutes, or {_LOG_IN}."
    return f"{failure}. Try again later, {_OR_FOLDER}."
