"""No side effect runs twice, out of order or unrecorded."""

import json
import sqlite3
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tercel import Agent, StorageError, TercelConfigError, ToolDefinitionError, tool
from tercel._runtime import drain
from tercel.agent import Progress, answers_for, open_run, read_paused
from tercel.guards import PersonalDataOrbital, Verdict, ask, orbital
from tercel.testing import ScriptedBackend
from tercel.tools import as_tool

PAY, BOTH = "[pay()]", "[pay(), send_receipt()]"


class Shop:
    """Tools that note each effect. A name in `faults` has that function called once, after it."""

    def __init__(self, **faults):
        self.done, self.faults = [], faults

    def tool(self, name, **options):
        def act() -> str:
            self.done.append(name)
            self.faults.pop(name, lambda: None)()
            return f"{name} went"

        return tool(act, name=name, **options)

    def agent(self, *replies, timeout=10, **options):
        tools = [self.tool(name) for name in ("send_receipt", "lock", "unlock")]
        tools += [self.tool("pay", timeout=timeout), self.tool("look", side_effects=False)]
        return Agent(tools, model=ScriptedBackend(replies), **options)


def raising(error):
    def fault():
        raise error

    return fault


def codes(result):
    return [call.error and call.error.code for call in result.calls]


class TestOrder:
    def test_no_side_effect_follows_a_failure_in_its_step(self):
        shop = Shop(pay=raising(OSError("declined")))

        result = shop.agent("[pay(), send_receipt(), look()]").run("Go")

        assert shop.done == ["pay", "look"]
        assert codes(result) == ["E_TOOL_EXCEPTION", "E_NOT_RUN", None]
        assert result.error.code == "E_TOOL_EXCEPTION"

    @pytest.mark.parametrize("again", [BOTH, "[send_receipt()]", "[pay(), lock()]"])
    def test_nor_when_the_model_writes_it_again(self, again):
        shop = Shop(pay=raising(OSError("declined")))

        shop.agent(BOTH, again, "It failed.", max_steps=5).run("Go")

        assert shop.done == ["pay"]

    def test_a_timeout_is_told_as_an_unknown_effect_and_ends_the_steps_effects(self, gate):
        shop = Shop(pay=gate.wait)
        agent = shop.agent(BOTH, "I cannot tell.", timeout=0.05, max_steps=2)

        result = agent.run("Go")

        assert codes(result) == ["E_TOOL_TIMEOUT", "E_NOT_RUN"]
        assert "effect is unknown" in result.calls[0].error.message
        assert "effect is unknown" in agent.router.backend.prompts[1]

    def test_no_side_effect_starts_while_one_that_timed_out_still_runs(self, gate):
        shop, model = Shop(pay=gate.wait), ScriptedBackend([PAY, *["[lock()]"] * 3])
        agent = Agent([shop.tool(name, timeout=0.2) for name in ("pay", "lock")], model=model)
        agent.run("Pay")

        assert codes(agent.run("Lock")) == ["E_NOT_RUN"]
        assert codes(agent.run("Lock", conversation_id="another")) == [None]
        gate.set()
        assert codes(agent.run("Lock")) == [None]


class TestRepeats:
    @pytest.mark.parametrize(
        "steps",
        [
            ["[lock()]", "[unlock()]", "[lock()]"],
            ["[lock(), unlock()]", "[lock()]"],
            ["[lock()]", "[unlock(), lock()]"],
        ],
    )
    def test_a_call_runs_again_once_something_has_changed(self, steps):
        shop = Shop()

        shop.agent(*steps, "It is locked.", max_steps=5).run("Go")

        assert shop.done == ["lock", "unlock", "lock"]

    @pytest.mark.parametrize("steps", [[BOTH, BOTH], [PAY, BOTH], [BOTH, "[look()]", BOTH]])
    def test_a_step_that_is_written_again_is_no_change(self, steps):
        shop = Shop()

        shop.agent(*steps, "Paid.", "Paid.", max_steps=5).run("Go")

        assert [name for name in shop.done if name != "look"] == ["pay", "send_receipt"]

    def test_a_failure_is_no_change(self):
        shop = Shop(send_receipt=raising(OSError()))

        shop.agent(PAY, "[send_receipt()]", PAY, "Paid.", max_steps=5).run("Go")

        assert shop.done == ["pay", "send_receipt"]


class TestResuming:
    @pytest.fixture
    def journal(self, tmp_path):
        return tmp_path / "journal.db"

    @pytest.fixture
    def make(self, journal):
        return lambda shop, *replies, **options: shop.agent(
            *replies, call_orbitals=[ask("pay")], journal=journal, **options
        )

    def test_a_second_resumption_gives_what_came_of_the_first(self, make, journal):
        shop = Shop()
        agent = make(shop, PAY, "[send_receipt()]", "All done.", max_steps=5)
        saved = json.dumps(agent.run("Go").paused)

        first = agent.resume(json.loads(saved), approved=True)
        second = make(shop, max_steps=5).resume(json.loads(saved), approved=True)

        assert shop.done == ["pay", "send_receipt"]
        assert (second.text, second.calls) == ("All done.", first.calls)
        assert second.messages == first.messages
        assert stat.S_IMODE(journal.stat().st_mode) == 0o600

    def test_of_many_at_once_only_one_pays(self, make):
        shop, start = Shop(), threading.Barrier(6)
        paused = make(shop, PAY).run("Go").paused

        def resume(_):
            start.wait()
            return make(shop).resume(paused, approved=True).status

        with ThreadPoolExecutor(6) as pool:
            assert "tool" in list(pool.map(resume, range(6)))
        assert shop.done == ["pay"]

    @pytest.mark.parametrize(
        ("chosen", "done"),
        [
            (["pay", "send_receipt"], ["pay", "pay", "send_receipt"]),
            (["send_receipt"], ["pay", "send_receipt"]),
            (["pay"], ["pay", "pay"]),
            ([], ["pay"]),
        ],
    )
    def test_a_call_that_may_have_run_needs_a_persons_word(self, make, chosen, done):
        shop = Shop(pay=raising(KeyboardInterrupt()))
        agent = make(shop, BOTH)
        paused = agent.run("Go").paused
        with pytest.raises(KeyboardInterrupt):
            agent.resume(paused, approved=True)

        doubt = make(shop, approve=lambda *_: True).resume(paused, approved=True)
        assert (doubt.status, codes(doubt), shop.done) == ("approval", ["E_INTERRUPTED"], ["pay"])
        ids = [one["id"] for one in doubt.paused["pending"] if one["name"] in chosen]
        for _ in range(2):
            agent.resume(doubt.paused, approved=ids)

        assert shop.done == done

    def test_a_call_that_fails_when_run_again_still_stops_the_next(self, make):
        shop = Shop(pay=raising(KeyboardInterrupt()))
        agent = make(shop, BOTH)
        paused = agent.run("Go").paused
        with pytest.raises(KeyboardInterrupt):
            agent.resume(paused, approved=True)
        shop.faults["pay"] = raising(OSError())

        agent.resume(agent.resume(paused, approved=True).paused, approved=True)

        assert shop.done == ["pay", "pay"]

    def test_old_results_are_dropped_and_still_bar_a_second_run(self, make, journal):
        shop = Shop()
        agent = make(shop, PAY)
        paused = agent.run("Go").paused
        agent.resume(paused, approved=True)
        with closing(sqlite3.connect(journal)) as database, database:
            database.execute("UPDATE tercel_journal SET expires_at = 0")

        with pytest.raises(TercelConfigError, match="30 days"):
            agent.resume(paused, approved=True)

        assert shop.done == ["pay"]
        assert b"pay went" not in journal.read_bytes()

    def test_nothing_runs_without_a_journal(self, make, journal):
        shop = Shop()
        agent = make(shop, PAY)
        journal.mkdir()

        with pytest.raises(StorageError):
            agent.resume(agent.run("Go").paused, approved=True)

        assert shop.done == []


class TestCheckpoints:
    def test_a_call_whose_intent_cannot_be_recorded_does_not_start(self):
        shop = Shop()
        run = open_run(shop.agent(BOTH), Progress([]), {})
        run.record = lambda _: raising(StorageError("the disk is full."))()

        result = drain(run.begin("Go"))

        assert (result.error.code, codes(result), shop.done) == ("E_STORAGE", ["E_NOT_RUN"] * 2, [])

    def test_each_holds_only_its_own_turn_and_can_be_resumed(self):
        history, checkpoints = Shop().agent("Hello.").run("Hi").messages, []
        run = open_run(Shop().agent("[pay(), look(), lock()]"), Progress([*history]), {})
        run.record = checkpoints.append
        drain(run.begin("Go"))

        def resumed(checkpoint):
            shop = Shop()
            agent = shop.agent()
            progress, saved = read_paused(json.loads(json.dumps(checkpoint)), agent.tools, history)
            result = drain(
                open_run(agent, progress, {}, saved).resume(answers_for(checkpoint, True))
            )
            assert result.text == "pay went\nlook went\nlock went"
            return shop.done

        assert "Hello" not in json.dumps(checkpoints)
        assert [len(one["pending"]) for one in checkpoints] == [2, 0, 1, 0]
        assert list(map(resumed, checkpoints)) == [
            ["pay", "look", "lock"],
            ["look", "lock"],
            ["lock"],
            [],
        ]

    def test_a_later_turn_asks_before_it_repeats_a_call_that_may_have_run(self, tmp_path):
        shop, progress = Shop(pay=raising(KeyboardInterrupt())), Progress([])
        agent = shop.agent(PAY, PAY, PAY, journal=tmp_path / "journal.db")
        with pytest.raises(KeyboardInterrupt):
            drain(open_run(agent, progress, {}).begin("Go"))

        doubt = agent.run("Try again", history=progress.messages)
        assert (doubt.status, shop.done) == ("approval", ["pay"])
        paid = agent.resume(doubt.paused, approved=True)

        assert (paid.status, agent.run("Once more", history=paid.messages).status) == ("tool",) * 2


class TestOutputOrbitals:
    CARD = "4111 1111 1111 1111"

    def run(self, reply, guard=None, **options):
        def show() -> str:
            return f"card {self.CARD}"

        def fail() -> None:
            raise ValueError(self.CARD)

        def charge(card: str) -> None: ...

        model, guard = ScriptedBackend([reply]), guard or PersonalDataOrbital()
        return Agent([show, fail, charge], model=model, output_orbitals=[guard], **options).run(
            "Go"
        )

    @pytest.mark.parametrize("reply", ["[show()]", "[show(), fail()]", f'[charge(card="{CARD}")]'])
    def test_they_see_results_errors_and_questions(self, reply):
        result = self.run(reply, call_orbitals=[ask("charge")])

        assert result.text
        assert "1111" not in f"{result.text} {result.error}"

    def test_a_blocked_result_blocks_the_run_and_a_blocked_question_names_its_tool(self):
        refuse = orbital(lambda ctx: Verdict.block(reply="No."), name="refuse")

        shown = self.run("[show()]", refuse)
        asked = self.run('[charge(card="9876")]', refuse, call_orbitals=[ask()])

        assert (shown.status, shown.text, asked.status) == ("blocked", "No.", "approval")
        assert "charge" in asked.text
        assert "9876" not in asked.text


def test_a_destructive_tool_has_side_effects():
    assert as_tool(tool(lambda: None, name="wipe", destructive=True)).destructive
    assert not as_tool(tool(lambda: None, name="add")).destructive
    with pytest.raises(ToolDefinitionError, match="destructive"):
        as_tool(tool(tool(lambda: None, name="wipe", destructive=True), side_effects=False))
