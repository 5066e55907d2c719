import pytest

from tercel.errors import CallError
from tercel.messages import ToolCall
from tercel.tools import as_tool, execute


@pytest.fixture
def run():
    """Execute a tool with raw arguments, and return the `CallResult`."""

    def run(source, arguments=None, **options):
        tool = as_tool(source)
        return execute(tool, ToolCall(tool.name, arguments), **options)

    return run


@pytest.fixture
def refusal():
    """Return the `CallError` with which a tool refuses some arguments."""

    def refusal(source, arguments, **options):
        with pytest.raises(CallError) as caught:
            as_tool(source).coerce(arguments, **options)
        return caught.value

    return refusal


@pytest.fixture
def taking():
    """Make a function that returns its one parameter, `x`, of the given type."""

    def taking(annotation):
        def echo(x):
            return x

        echo.__annotations__ = {"x": annotation}
        return echo

    return taking
