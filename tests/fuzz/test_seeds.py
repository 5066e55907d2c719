"""The fuzzers' properties hold for their seeds, and fail for readers that are broken."""

import pytest

from fuzz import calls, streams
from fuzz.cutting import at_random, one_by_one
from fuzz.readers import BACKENDS, read_as_backend
from tercel.routing.parse import AnswerStream, Reply, _values, parse_reply


@pytest.mark.parametrize("target", [calls, streams], ids=["calls", "streams"])
@pytest.mark.parametrize("cut", [at_random, one_by_one])
def test_the_properties_hold_for_every_seed_and_for_parts_of_it(target, cut):
    for seed in target.SEEDS:
        assert b"".join(cut(seed)) == seed
        for length in (0, len(seed) // 2, len(seed) - 1, len(seed)):
            target.check(seed[:length], cut)


def test_the_seeds_reach_past_the_first_refusal():
    replies = [parse_reply(seed.decode(), calls.NAMES) for seed in calls.SEEDS]
    assert [reply for reply in replies if not reply.calls] == [
        Reply(calls.SEEDS[0].decode(), ()),
        Reply(calls.SEEDS[1].decode(), ()),
        Reply("", ()),
        Reply("No need.", ()),
    ]
    for index, reader in enumerate(streams.READERS):
        if reader[0] in BACKENDS:
            bodies = (seed[1:] for seed in streams.SEEDS if seed[0] == index)
            assert any(read_as_backend(*reader, [body]).error is None for body in bodies), reader


@pytest.mark.parametrize(
    ("target", "owner", "name", "broken"),
    [
        (calls, AnswerStream, "feed", lambda self, chunk: chunk),
        (calls, _values, "_unescape", lambda match: match[0]),
        (streams, streams, "ndjson", lambda chunks: b"\n".join(chunks).split()),
    ],
    ids=["shows calls", "keeps escapes", "ends lines at cuts"],
)
def test_the_properties_notice_a_broken_reader(monkeypatch, target, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)

    with pytest.raises(AssertionError):
        for seed in target.SEEDS:
            target.check(seed, one_by_one)
