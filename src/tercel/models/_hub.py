"""Files from the Hugging Face Hub.

`huggingface_hub` supplies the user's settings: endpoint, token, proxy, offline mode and cache.
The transfer is ours, because its own starts again from zero after an interruption.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tercel.errors import ModelLoadError
from tercel.models._cache import file_sha256, require_space
from tercel.models._progress import Progress, announce

T = TypeVar("T")

_RETRY_PAUSES_SECONDS = (0.5, 2.0)
_CONNECT_SECONDS = 10
_READ_SECONDS = 30
_QUIET_BELOW_BYTES = 10_000_000
_LOG_IN = 'log in with "hf auth login" or set HF_TOKEN.'


class Refused(ModelLoadError):
    """The hub will not serve this: it is missing, private, gated or blocked."""


class Unreachable(ModelLoadError):
    """The network or the hub failed. Another try may succeed."""


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size_bytes: int
    sha256: str | None = None

    def matches(self, copy: Path) -> bool:
        is_whole = copy.stat().st_size == self.size_bytes
        return is_whole and (self.sha256 is None or file_sha256(copy) == self.sha256)


@dataclass(frozen=True)
class Repo:
    """One commit of a repository.

    With `offline`, the hub could not be reached, and `files` are only those that the user's
    Hugging Face cache holds.
    """

    name: str
    commit: str
    files: Mapping[str, RemoteFile]
    offline: Unreachable | None = None

    @property
    def source(self) -> str:
        return f"{self.name}@{self.commit}"

    def fetch(self, path: str, work: Path) -> Path:
        """Return the user's own copy of a file if it is sound, or else download it to `work`."""
        file, copies = self.files[path], self._copies(path, work)
        for copy in copies:
            if os.path.isfile(copy) and file.matches(copy):  # noqa: PTH113
                return copy
        self._download(file, copies[-1])
        return copies[-1]

    def bytes_to_download(self, path: str, work: Path) -> int:
        """How much of a file is still to come, going by sizes alone."""
        copies = self._copies(path, work)
        held = max(map(_size, [*copies, copies[-1].with_suffix(".part")]))
        return max(self.files[path].size_bytes - held, 0)

    def _copies(self, path: str, work: Path) -> list[Path]:
        """Where a file may already be. The last place is where a download goes."""
        digest, theirs = self.files[path].sha256, _user_cache(self.name)
        # Named by content, so a download never resumes onto another version of the file.
        identity = f"{digest or self.source}/{path}"
        return [
            theirs / "snapshots" / self.commit / path,
            *([theirs / "blobs" / digest] if digest else []),
            work / hashlib.sha256(identity.encode()).hexdigest()[:32],
        ]

    def _download(self, file: RemoteFile, target: Path) -> None:
        part = target.with_suffix(".part")
        if _size(part) > file.size_bytes:
            part.unlink()
        require_space(target.parent, file.size_bytes - _size(part))
        part.touch()
        label = f"Downloading {self.name}/{file.path}"
        is_small = file.size_bytes < _QUIET_BELOW_BYTES and not file.sha256
        with Progress(label, file.size_bytes, quiet=is_small) as progress:
            while _size(part) < file.size_bytes:
                _retrying(lambda: self._extend(file, part, progress))
            if not file.matches(part):
                part.unlink()
                raise ModelLoadError(
                    f"{file.path} from {self.name} arrived damaged, and was discarded.",
                    hint="try again; if it recurs, check for a proxy that alters downloads.",
                )
        part.replace(target)

    def _extend(self, file: RemoteFile, part: Path, progress: Progress) -> None:
        """Make `part` longer, or raise. A connection that is cut after some progress is fine."""
        start = _size(part)
        url = _file_url(self.name, self.commit, file)
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        cause = None
        try:
            with _request(url, self.name, headers) as response, part.open("ab") as output:
                # A server that ignores Range sends the whole file again.
                position = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
                for chunk in response.iter_bytes():
                    output.write(chunk[max(start - position, 0) :])
                    position += len(chunk)
                    progress.update(position)
                    if position > file.size_bytes:
                        break
                output.flush()
                os.fsync(output.fileno())
        except Unreachable as error:
            if not _size(part):
                raise
            cause = error
        if _size(part) == start:
            raise Unreachable(
                f"the download of {file.path} from {self.name} was cut "
                f"after {start:,} of {file.size_bytes:,} bytes.",
                hint="check the connection and try again; the download resumes where it stopped.",
            ) from cause


def open_repo(name: str) -> Repo:
    """List a repository's main branch, or failing that the user's cached copy of it."""
    try:
        return _retrying(lambda: _list(name))
    except Unreachable as error:
        if repo := _list_user_cache(name, error):
            return repo
        raise


def _list(name: str) -> Repo:
    try:
        with _request(f"{constants.ENDPOINT}/api/models/{name}", name) as response:
            response.read()
        commit = _checked_commit(response.json()["sha"])
        try:
            files = _list_files(name, commit)
        except Refused:
            # A mirror's summary can name a commit other than the one whose files it holds.
            files = _list_files(name, "main")
            commit = _served_commit(name, min(files.values(), key=lambda file: file.size_bytes))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Unreachable(
            f"{constants.ENDPOINT} did not answer as a model hub when asked for {name}.",
            hint="check HF_ENDPOINT, and any proxy or sign-in page on this network.",
        ) from error
    return Repo(name, commit, files)


def _list_files(name: str, revision: str) -> dict[str, RemoteFile]:
    tree = f"{constants.ENDPOINT}/api/models/{name}/tree/{revision}"
    files = {}
    query = "recursive=true"
    while query:
        with _request(f"{tree}?{query}", name) as response:
            response.read()
        for item in response.json():
            if item["type"] == "file" and _stays_inside(item["path"]):
                # The hub masks the hashes of a gated repository.
                digest = re.fullmatch(r"[0-9a-f]{64}", (item.get("lfs") or {}).get("oid", ""))
                files[item["path"]] = RemoteFile(
                    item["path"], int(item["size"]), digest[0] if digest else None
                )
        # Only the query: a mirror's link may name another host, which must not get the token.
        query = response.links.get("next", {}).get("url", "").partition("?")[2]
    return files


def _served_commit(name: str, file: RemoteFile) -> str:
    """Ask which commit a file of the main branch comes from. Some mirrors tell only a HEAD."""
    with _request(_file_url(name, "main", file), name, method="HEAD") as response:
        before_redirects = [*response.history, response][0]
    return _checked_commit(before_redirects.headers["X-Repo-Commit"])


def _checked_commit(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]+", text):  # It becomes part of a path and of a URL.
        raise ValueError(text)
    return text


def _file_url(name: str, revision: str, file: RemoteFile) -> str:
    return f"{constants.ENDPOINT}/{name}/resolve/{revision}/{quote(file.path)}"


def _list_user_cache(name: str, cause: Unreachable) -> Repo | None:
    try:
        commit = (_user_cache(name) / "refs" / "main").read_text("ascii").strip()
        snapshot = _user_cache(name) / "snapshots" / commit
        sizes = {
            path.relative_to(snapshot).as_posix(): path.stat().st_size
            for path in snapshot.rglob("*")
            if path.is_file()
        }
    except (OSError, ValueError):
        return None
    return Repo(name, commit, {path: RemoteFile(path, size) for path, size in sizes.items()}, cause)


@contextmanager
def _request(
    url: str, repo: str, headers: Mapping[str, str] | None = None, method: str = "GET"
) -> Iterator[httpx2.Response]:
    read_seconds = max(_READ_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    try:
        with get_session().stream(
            method,
            url,
            headers={**build_hf_headers(library_name="tercel"), **(headers or {})},
            timeout=httpx2.Timeout(read_seconds, connect=_CONNECT_SECONDS),
            follow_redirects=True,
        ) as response:
            if not response.is_success:
                raise _explain(response, repo)
            yield response
    except OfflineModeIsEnabled as error:
        raise Unreachable(
            f"{repo} is not in the cache, and HF_HUB_OFFLINE is set.",
            hint="unset HF_HUB_OFFLINE for one run, or give the path of a local model.",
        ) from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise Unreachable(
            f"cannot reach {constants.ENDPOINT} to download {repo}: "
            f"{str(error).rstrip('.') or type(error).__name__}.",
            hint="connect to the network for one run, or give the path of a local model.",
        ) from error


def _explain(response: httpx2.Response, repo: str) -> ModelLoadError:
    status = response.status_code
    if response.headers.get("X-Error-Code") == "GatedRepo":
        return Refused(
            f"{repo} is gated: its publisher must grant you access.",
            hint=f"accept the terms at {constants.ENDPOINT}/{repo}, then {_LOG_IN}",
        )
    # To a stranger, the hub answers 401 for a missing repository as for a private one.
    if status in (401, 404):
        return Refused(
            f"{repo} was not found on {constants.ENDPOINT}.",
            hint=f"check the spelling; if it is private, {_LOG_IN}",
        )
    if status in (408, 429) or status >= 500:
        return Unreachable(
            f"{constants.ENDPOINT} answered HTTP {status} for {repo}.", hint="try again later."
        )
    return Refused(
        f"{constants.ENDPOINT} refused to serve {repo} (HTTP {status}).",
        hint="check that your token and your network allow it, or give the path of a local model.",
    )


def _retrying(attempt: Callable[[], T]) -> T:
    for pause_seconds in () if constants.is_offline_mode() else _RETRY_PAUSES_SECONDS:
        try:
            return attempt()
        except Unreachable as error:
            if isinstance(error.__cause__, httpx2.TimeoutException):  # The wait was a long one.
                announce(f"No answer from {constants.ENDPOINT}; trying again")
            time.sleep(pause_seconds)
    return attempt()


def _user_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _stays_inside(path: str) -> bool:
    parts = PurePosixPath(path)
    return not (parts.is_absolute() or ".." in parts.parts or re.search(r"[\\:\0]", path))


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113
