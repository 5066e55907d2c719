import asyncio
from contextlib import closing

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from tercel import Atom, Verdict, orbital
from tercel.backends import OpenAIBackend
from tercel.connectors import NativeConnector
from tercel.testing import ScriptedBackend
from tests.backends.stub import Stub, openai_says

WORDS = ("halibut", "Brest", "mackerel")


@pytest.fixture
def traced():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def tide(port: str) -> str:
        with provider.get_tracer("own").start_as_current_span("own"):
            pass
        raise KeyError(port)

    def run(drive=lambda agent: agent.run("halibut"), model=None):
        guard = [orbital(lambda ctx: Verdict.allow(), name="g")]
        connector = NativeConnector(model or ScriptedBackend(['[tide(port="Brest")]', "mackerel"]))
        agent = Atom(
            name="a",
            instructions="",
            connector=connector,
            tools=[tide],
            call_orbitals=guard,
            result_orbitals=guard,
            tracer_provider=provider,
        ).build()
        with provider.get_tracer("own").start_as_current_span("request"):
            drive(agent)
        return exporter.get_finished_spans()

    return run


@pytest.mark.parametrize("drive", [lambda a: a.run("Hi"), lambda a: asyncio.run(a.arun("Hi"))])
def test_spans_nest_under_the_callers(traced, drive):
    spans = traced(drive)
    names = {span.context.span_id: span.name for span in spans}
    assert {(names[span.parent.span_id], span.name) for span in spans if span.parent} == {
        ("request", "tercel.turn"),
        *[("tercel.turn", f"tercel.{n}") for n in ("input", "decide", "call", "result", "output")],
        ("tercel.decide", "chat scripted"),
        ("tercel.call", "tercel.orbital g"),
        ("tercel.result", "tercel.orbital g"),
        ("tercel.turn", "execute_tool tide"),
        ("execute_tool tide", "own"),
    }


@pytest.mark.parametrize(
    ("off", "on"), [("", "true"), ("NO_CONTENT", "SPAN_ONLY"), ("EVENT_ONLY", "span_and_event")]
)
def test_spans_hold_no_content_unless_asked(traced, monkeypatch, off, on):
    variable = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
    monkeypatch.setenv(variable, off)
    plain = "".join(span.to_json() for span in traced())
    assert "E_TOOL_EXCEPTION" in plain
    assert not any(word in plain for word in WORDS)
    monkeypatch.setenv(variable, on)
    full = "".join(span.to_json() for span in traced())
    assert all(word in full for word in WORDS)


def test_a_pass_names_its_provider_and_is_a_clients_if_it_goes_to_a_server(traced):
    traced()
    with closing(Stub()) as stub:
        stub.on("/v1/chat/completions", openai_says("Hello."))
        spans = traced(model=OpenAIBackend("m", stub.url, api_key="", mode="text"))

    keys = ("gen_ai.provider.name", "server.address", "server.port")
    passes = (span for span in spans if span.name.startswith("chat "))
    assert {(span.name, span.kind, *map(span.attributes.get, keys)) for span in passes} == {
        ("chat scripted", SpanKind.INTERNAL, "tercel", None, None),
        ("chat m", SpanKind.CLIENT, "openai", "127.0.0.1", stub.server_port),
    }


def test_a_program_that_does_not_trace_does_not_load_the_api(python):
    program = """
        import sys
        from tercel import Agent
        from tercel.testing import ScriptedBackend
        Agent(model=ScriptedBackend(["Hello."])).run("Hi")
        print("opentelemetry" in sys.modules)
    """
    assert python(program).stdout == "False\n"
