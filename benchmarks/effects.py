"""Fit the probe that tells, from a tool's name or description, whether it only reads.

The phrases are model-written. Each verb meets many things, so that the topic tells nothing.
"""

from __future__ import annotations

import random

from benchmarks import harness
from benchmarks.calibration import Row, fit_probe, write_probe
from tercel.models import default_encoder
from tercel.routing.decide._confidence import READS

_READS = """
get, find, search, search for, list, show, look up, fetch, retrieve, read, view, check, query,
describe, display, count, calculate, compute, estimate, predict, convert, compare, analyze,
determine, evaluate, solve, measure, identify, locate, discover, browse, inspect, summarize,
translate, classify, extract, recommend, suggest, return, provide information about, tell,
get details of, get the status of, check the availability of, calculate the total of, forecast
"""
_CHANGES = """
set, add, create, make, delete, remove, cancel, update, change, edit, rename, move, copy, send,
post, publish, book, reserve, order, buy, purchase, pay, transfer, refund, schedule, start, stop,
restart, pause, play, run, execute, turn on, turn off, open, close, lock, unlock, save, write,
store, upload, install, deploy, assign, approve, archive, enable, disable, reset, clear, mark,
share, submit, register, call, adjust, increase, switch, commit, merge, revert, block, sell, log,
record, control, manage, apply, request, forget, remember, check in, check out, find and replace
"""
_THINGS = """
weather, order, invoice, file, folder, email, message, contact, event, meeting, alarm, timer, light,
door, thermostat, song, film, recipe, flight, train, hotel room, table, ticket, account, balance,
payment, stock, loan, server, database, user, branch, note, task, photo, document, patient, court
case, product, price, address, route, distance, area of a circle, probability, mean, velocity,
temperature, population, gene, molecule, history, player, team, score, game, painting, news, volume
"""
_ENDINGS = """
for a city, by its id, of a user, in a given year, with the given name, based on several criteria,
at a location, from the database, between two dates, given its parameters
"""
_EACH = 12


def phrases(draw: random.Random) -> list[tuple[str, bool]]:
    reads, changes, things, endings = (
        " ".join(text.split()).split(", ") for text in (_READS, _CHANGES, _THINGS, _ENDINGS)
    )
    found = []
    for verb in (*reads, *changes):
        for thing in draw.sample(things, _EACH):
            first, _, rest = verb.partition(" ")
            third = f"{first}{'es' if first.endswith(('h', 's')) else 's'} {rest}".strip()
            article, ending = draw.choice(("a", "the")), draw.choice(endings)
            name = draw.choice([f"{verb} {thing}"] * 3 + [f"{thing} {verb}"])
            sentence = f"{draw.choice((verb, verb, third))} {article} {thing} {ending}"
            found += [(name, verb in reads), (sentence, verb in reads)]
    return found


def main() -> None:
    texts, labels = zip(*phrases(random.Random(0)), strict=True)
    vectors = default_encoder().encode(texts)
    rows = [Row("", {}, label, "", one) for one, label in zip(vectors, labels, strict=True)]
    write_probe(READS, fit_probe(rows))


if __name__ == "__main__":
    harness.run(main)
