"""Models and their files from the Hugging Face Hub.

`huggingface_hub` supplies the user's settings: endpoint, token, proxy, offline mode and cache.
The transfer is ours, because its own starts again from zero after an interruption.
"""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from tercel.errors import ModelLoadError
from tercel.models._cache import Entry, Manifest, file_sha256, require_memory, require_space
from tercel.models._checkpoint import Checkpoint, Damaged, Unconvertible
from tercel.models._convert import QUANTS, convert
from tercel.models._progress import announce, progress
from tercel.models._specs import DEFAULT_QUANT, Build, HubSpec, choose_build, find_builds, is_gguf

T = TypeVar("T")

_RETRY_PAUSES_SECONDS = (0.5, 2.0)
_CONNECT_SECONDS = 10
_READ_SECONDS = 30
_QUIET_BELOW_BYTES = 10_000_000
_LEAVES_ITS_FOLDER = re.compile(r"^/|(^|/)\.\.(/|$)|[\\:\0]")
_LOG_IN = 'log in with "hf auth login" or set HF_TOKEN.'
_OR_LOCAL = "or give the path of a local model."


class Refused(ModelLoadError):
    """The hub will not serve this: it is missing, private, gated or blocked."""


class Unreachable(ModelLoadError):
    """The network or the hub failed. Another try may succeed."""


class RemoteFile(NamedTuple):
    size_bytes: int
    sha256: str | None = None

    def matches(self, copy: Path) -> bool:
        is_whole = os.path.isfile(copy) and _size(copy) == self.size_bytes  # noqa: PTH113
        return is_whole and (self.sha256 is None or file_sha256(copy) == self.sha256)


@dataclass(frozen=True)
class Repo:
    """One commit of a repository, whose downloads go to the folder `work`.

    With `offline`, the hub could not be reached, and `files` are only those that the user's
    Hugging Face cache holds.
    """

    name: str
    work: Path
    commit: str
    files: Mapping[str, RemoteFile]
    offline: Unreachable | None = None

    @property
    def source(self) -> str:
        return f"{self.name}@{self.commit}"

    def fetch(self, path: str) -> Path:
        """Return the user's own copy of a file if it is sound, or else download it."""
        file, copies = self.files[path], self._copies(path)
        if found := next(filter(file.matches, copies), None):
            return found
        part = copies[-1].with_suffix(".part")
        if _size(part) > file.size_bytes:
            part.unlink()
        require_space(self.work, file.size_bytes - _size(part))
        part.touch()
        is_small = file.size_bytes < _QUIET_BELOW_BYTES and not file.sha256
        with progress(f"Downloading {self.name}/{path}", file.size_bytes, is_small) as update:
            while _size(part) < file.size_bytes:
                _retrying(lambda: self._extend(path, part, update))
            if not file.matches(part):
                part.unlink()
                raise ModelLoadError(
                    f"{path} from {self.name} arrived damaged, and was discarded.",
                    hint="try again; if it recurs, check for a proxy that alters downloads.",
                )
        return part.replace(copies[-1])

    def bytes_to_download(self, path: str) -> int:
        """How much of a file is still to come, going by sizes alone."""
        copies = self._copies(path)
        held = max(map(_size, [*copies, copies[-1].with_suffix(".part")]))
        return max(self.files[path].size_bytes - held, 0)

    def _copies(self, path: str) -> list[Path]:
        """Where a file may already be. The last place is where a download goes."""
        digest, theirs = self.files[path].sha256, _user_cache(self.name)
        # Named by content, so a download never resumes onto another version of the file.
        name = hashlib.sha256(f"{digest or self.source}/{path}".encode()).hexdigest()[:32]
        blobs = [theirs / "blobs" / digest] if digest else []
        return [theirs / "snapshots" / self.commit / path, *blobs, self.work / name]

    def _extend(self, path: str, part: Path, update: Callable[[int], None]) -> None:
        """Make `part` longer, or raise. A connection that is cut after some progress is fine."""
        start, size_bytes, cause = _size(part), self.files[path].size_bytes, None
        route = f"{self.name}/resolve/{self.commit}/{quote(path)}"
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        try:
            with _request(route, self.name, headers) as response, part.open("ab") as output:
                # A server that ignores Range sends the whole file again.
                position = start if response.status_code == httpx2.codes.PARTIAL_CONTENT else 0
                for chunk in response.iter_bytes():
                    output.write(chunk[max(start - position, 0) :])
                    update(position := position + len(chunk))
                    if position > size_bytes:
                        break
        except Unreachable as error:
            if not _size(part):
                raise
            cause = error
        if _size(part) == start:
            raise Unreachable(
                f"the download of {path} from {self.name} was cut "
                f"after {start:,} of {size_bytes:,} bytes.",
                hint="check the connection and try again; the download resumes where it stopped.",
            ) from cause


def pull(spec: HubSpec, entry: Entry) -> Manifest:
    """Convert the safetensors, or take a GGUF that the hub serves. Hold the entry's lock.

    At 8 bits converting comes first: it gives the weights that were measured, and the tuned
    engine's files. For any other quantisation, the publisher's file does.
    """
    repo, quant = open_repo(spec.repo, entry.work), spec.quant or DEFAULT_QUANT
    checkpoint = Checkpoint(spec.repo, repo.files, repo.fetch, repo.bytes_to_download)
    has_safetensors = any(path.endswith(".safetensors") for path in repo.files)
    # Without this file, a partial copy would convert into a model that has no chat template.
    is_whole = not repo.offline or "tokenizer_config.json" in repo.files
    can_convert = has_safetensors and is_whole and quant in QUANTS
    offered: list[str] = []
    failure = refusal = None
    for source in _sources(repo, quant):
        try:
            if source:
                builds = find_builds(source.files)
                offered += (build.quant or build.stem for build in builds)
                if build := choose_build(builds, spec.quant):
                    return _download(spec, source, build, entry)
            elif can_convert:
                name = spec.repo.partition("/")[2]
                return convert(checkpoint, entry, str(spec), name, repo.source, quant)
        except (Unconvertible, Damaged) as error:
            failure = error
        except Refused as error:
            refusal = error  # Anyone may list a gated repository; only its files are refused.

    if obstacle := refusal or repo.offline:
        raise obstacle from failure
    choices = [f"The hub has {', '.join(dict.fromkeys(offered))}."] if offered else []
    if has_safetensors and not failure:
        choices.append(f"Conversion gives {', '.join(QUANTS)}.")
    if choices:
        message = f"{spec.repo} has no {spec.quant} build. {' '.join(choices)}"
        hint = f'name one of those, or write "{HubSpec(spec.repo)}" to let tercel choose.'
        raise ModelLoadError(message, hint=hint) from failure
    message = f"{spec.repo} has neither a GGUF file nor safetensors."
    raise failure or ModelLoadError(message, hint="name a repository that has a GGUF build of it.")


def _sources(repo: Repo, quant: str) -> Iterator[Repo | None]:
    """Where to look for a GGUF, with `None` where converting takes its turn."""
    if quant == DEFAULT_QUANT:
        yield None
    yield repo
    if not repo.name.lower().endswith("-gguf"):
        with suppress(Refused, Unreachable):
            yield open_repo(f"{repo.name}-GGUF", repo.work)
    if quant != DEFAULT_QUANT:
        yield None


def _download(spec: HubSpec, repo: Repo, build: Build, entry: Entry) -> Manifest:
    if download_bytes := sum(map(repo.bytes_to_download, build.paths)):
        require_memory(spec.repo, sum(repo.files[path].size_bytes for path in build.paths))
        require_space(entry.work, download_bytes)
    files = {path.split("/")[-1]: repo.fetch(path) for path in build.paths}
    for name, path in files.items():
        if not is_gguf(path):
            hint = "choose another quantisation or another repository."
            raise ModelLoadError(f"{name} in {repo.name} is not a GGUF file.", hint=hint)
    return entry.commit(str(spec), files, source=repo.source, quant=build.quant)


def open_repo(name: str, work: Path) -> Repo:
    """List a repository's main branch, or failing that the user's cached copy of it."""
    try:
        return Repo(name, work, *_retrying(lambda: _list(name)))
    except Unreachable as error:
        with suppress(OSError, ValueError):
            commit = (_user_cache(name) / "refs" / "main").read_text("ascii").strip()
            snapshot = _user_cache(name) / "snapshots" / commit
            paths = filter(Path.is_file, snapshot.rglob("*"))
            files = {p.relative_to(snapshot).as_posix(): RemoteFile(_size(p)) for p in paths}
            return Repo(name, work, commit, files, offline=error)
        raise


def _list(name: str) -> tuple[str, dict[str, RemoteFile]]:
    try:
        commit = _checked(_get(f"api/models/{name}", name).json()["sha"])
        with suppress(Refused):
            return commit, _list_files(name, commit)
        # A mirror's summary can name a commit other than the one whose files it holds. Some tell
        # the right one only in answer to a HEAD, and before they redirect.
        files = _list_files(name, "main")
        smallest = min(files, key=lambda path: files[path].size_bytes)
        response = _get(f"{name}/resolve/main/{quote(smallest)}", name, "HEAD")
        return _checked([*response.history, response][0].headers["X-Repo-Commit"]), files
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Unreachable(
            f"{constants.ENDPOINT} did not answer as a model hub when asked for {name}.",
            hint="check HF_ENDPOINT, and any proxy or sign-in page on this network.",
        ) from error


def _list_files(name: str, revision: str) -> dict[str, RemoteFile]:
    files, query = {}, "recursive=true"
    while query:
        response = _get(f"api/models/{name}/tree/{revision}?{query}", name)
        for item in response.json():
            if item["type"] == "file" and not _LEAVES_ITS_FOLDER.search(item["path"]):
                # The hub masks the hashes of a gated repository.
                digest = re.fullmatch(r"[0-9a-f]{64}", (item.get("lfs") or {}).get("oid", ""))
                files[item["path"]] = RemoteFile(int(item["size"]), digest[0] if digest else None)
        # Only the query: a mirror's link may name another host, which must not get the token.
        query = response.links.get("next", {}).get("url", "").partition("?")[2]
    return files


def _checked(commit: str) -> str:
    if not re.fullmatch(r"[0-9a-f]+", commit):  # It becomes part of a path and of a URL.
        raise ValueError(commit)
    return commit


def _get(route: str, repo: str, method: str = "GET") -> httpx2.Response:
    with _request(route, repo, {}, method) as response:
        response.read()
    return response


@contextmanager
def _request(
    route: str, repo: str, headers: dict[str, str], method: str = "GET"
) -> Iterator[httpx2.Response]:
    read_seconds = max(_READ_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    try:
        with get_session().stream(
            method,
            f"{constants.ENDPOINT}/{route}",
            headers=build_hf_headers(library_name="tercel") | headers,
            timeout=httpx2.Timeout(read_seconds, connect=_CONNECT_SECONDS),
            follow_redirects=True,
        ) as response:
            if not response.is_success:
                raise _explain(response, repo)
            yield response
    except OfflineModeIsEnabled as error:
        message = f"{repo} is not in the cache, and HF_HUB_OFFLINE is set."
        raise Unreachable(message, hint=f"unset HF_HUB_OFFLINE for one run, {_OR_LOCAL}") from error
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        reason = str(error).rstrip(".") or type(error).__name__
        message = f"cannot reach {constants.ENDPOINT} to download {repo}: {reason}."
        raise Unreachable(message, hint=f"go online for one run, {_OR_LOCAL}") from error


def _explain(response: httpx2.Response, repo: str) -> ModelLoadError:
    hub, status = constants.ENDPOINT, response.status_code
    if response.headers.get("X-Error-Code") == "GatedRepo":
        hint = f"accept the terms at {hub}/{repo}, then {_LOG_IN}"
        return Refused(f"{repo} is gated: its publisher must grant you access.", hint=hint)
    # To a stranger, the hub answers 401 for a missing repository as for a private one.
    if status in (401, 404):
        hint = f"check the spelling; if it is private, {_LOG_IN}"
        return Refused(f"{repo} was not found on {hub}.", hint=hint)
    if status in (408, 429) or status >= 500:
        return Unreachable(f"{hub} answered HTTP {status} for {repo}.", hint="try again later.")
    hint = f"check that your token and your network allow it, {_OR_LOCAL}"
    return Refused(f"{hub} refused to serve {repo} (HTTP {status}).", hint=hint)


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


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0  # noqa: PTH113
