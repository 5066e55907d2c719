import os
import shutil
from pathlib import Path

import pytest

from tercel.backends._engine import PrefixCache


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prefixes"


def opened(folder, identity="model", max_bytes=25):
    cache = PrefixCache(folder, identity, max_bytes)
    assert cache.prepare()
    return cache


def save(cache, text, data=b"ten bytes!"):
    cache.save(text, lambda _, path: bool(path.write_bytes(data)))
    for path in cache.folder.iterdir():  # The clock may be too coarse to tell saves apart.
        os.utime(path, (0, path.stat().st_mtime - 10))


def has(cache, text):
    return cache.restore(text, lambda *_: True)


def test_a_state_is_found_only_for_its_own_text_and_model(folder):
    save(opened(folder), "a")

    assert has(opened(folder), "a")
    assert not has(opened(folder), "b")
    assert not has(opened(folder, "other model"), "a")


def test_the_least_recently_used_state_makes_room(folder):
    cache = opened(folder)
    save(cache, "a")
    save(cache, "b")
    has(cache, "a")

    save(cache, "c")

    assert [has(cache, text) for text in "abc"] == [True, False, True]


def test_a_state_over_the_bound_displaces_nothing(folder):
    cache = opened(folder)
    save(cache, "a")

    save(cache, "b", b"x" * 26)

    assert has(cache, "a")
    assert len(list(folder.iterdir())) == 1


def test_a_lowered_bound_applies_at_once(folder):
    save(opened(folder), "a")

    opened(folder, max_bytes=5)

    assert not list(folder.iterdir())


def test_a_damaged_state_is_deleted_and_never_loaded(folder):
    save(opened(folder), "a")
    (path,) = folder.iterdir()
    path.write_bytes(b"ten bytes?")

    assert not opened(folder).restore("a", pytest.fail)
    assert not path.exists()


def test_a_state_that_the_engine_refuses_is_deleted(folder):
    save(cache := opened(folder), "a")

    assert not cache.restore("a", lambda *_: False)
    assert not list(folder.iterdir())


def test_a_failed_save_leaves_nothing(folder):
    opened(folder).save("a", lambda _, path: not path.write_bytes(b"half"))

    assert not list(folder.iterdir())


def test_only_an_abandoned_unfinished_file_is_cleared(folder):
    (folder / "a folder").mkdir(parents=True)
    (folder / "new.partial").touch()
    (folder / "old.partial").touch()
    os.utime(folder / "old.partial", (0, 0))

    opened(folder)

    assert {path.name for path in folder.iterdir()} == {"a folder", "new.partial"}


def test_the_cache_recovers_from_being_cleared(folder):
    cache = opened(folder)
    shutil.rmtree(folder)

    assert not has(cache, "a")
    save(cache, "a")
    assert has(cache, "a")


def test_a_bound_of_zero_turns_the_cache_off(folder):
    assert not PrefixCache(folder, "model", 0).prepare()
    assert not folder.exists()


def test_a_folder_that_cannot_be_made_is_only_a_warning(folder, caplog):
    folder.touch()

    assert not PrefixCache(folder, "model", 25).prepare()
    assert "cannot be cached" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_other_users_cannot_read_the_prompts(folder):
    save(opened(folder), "a")

    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_a_disk_that_takes_no_more_is_warned_of_once(folder, caplog):
    cache = opened(folder)

    for text in "ab":
        cache.save(text, lambda *_: False)

    (warning,) = caplog.messages
    assert f"cannot be cached in {folder}" in warning


def test_a_file_that_cannot_be_deleted_does_not_stop_the_eviction(folder, monkeypatch):
    def unlink(path, real=Path.unlink):
        if path.name.startswith(cache.key("b")):
            raise PermissionError
        real(path)

    cache = opened(folder)
    save(cache, "a")
    save(cache, "b")
    monkeypatch.setattr(Path, "unlink", unlink)

    opened(folder, max_bytes=1)

    assert [has(cache, text) for text in "ab"] == [False, True]
