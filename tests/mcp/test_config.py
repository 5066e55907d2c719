import json
import os
import re

import pytest

from tercel import TercelConfigError
from tercel.mcp import MCPTools
from tercel.mcp._config import read_servers
from tests.mcp.servers import config

ARGS = ["Łódź", "http://a/b", "/* kept */", "x,]", 'say "//"', "C:\\Work\\"]
SERVERS = {"notes": {"command": "run", "args": ARGS}, "web": {"url": "http://localhost:1/mcp"}}
CLEAN = json.dumps(config(**SERVERS), indent=2, ensure_ascii=False)
COMMENTED = '// "mine\n' + CLEAN.replace("]\n", "], /* a\n b */ // c\n").replace("}\n}", "},\n}")
SECRET = "tok" + "Zq81" * 4


@pytest.fixture
def read(tmp_path):
    def read(data):
        (file := tmp_path / "mcp.json").write_bytes(data.encode() if type(data) is str else data)
        return read_servers(file)

    return read


def one(**entry):
    return read_servers(config(a=entry))[0]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("  ", "\xa0 "),
        COMMENTED,
        COMMENTED.replace("\n", "\r\n").encode("utf-16"),
        COMMENTED.replace("\n", "\r"),
        json.dumps({"inputs": [], "servers": SERVERS}),
        json.dumps({"editor.tabSize": 2, "mcp": {"servers": SERVERS}}),
        json.dumps(SERVERS),
    ],
    ids=range(11),
)
def test_a_file_reads_the_same_however_it_was_saved(read, data):
    notes, web = read(data)

    assert (notes.name, notes.place.command, list(notes.place.args)) == ("notes", "run", ARGS)
    assert (str(web.place.address), web.place.target) == ("http://localhost:1", "/mcp")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("// nothing\n", "is empty"),
        ("[]", "must be an object"),
        ('{"mcpservers": {"a": {"command": "x"}}}', 'has no "mcpServers"'),
        ('{"mcpServers": []}', '"mcpServers" must be an object'),
        ('{"servers": {"a": "x"}}', 'server "a" must be an object'),
        ('/*\n*/{"servers": {"a": {"command": "C:\\Work"}}}', "(?s)line 2, column 36.*twice"),
        ('{"servers": {"a": {"command": "C:\\tools"}}}', '(?s)"a": "command" holds.*twice'),
        ('{"a": {"command": "x", "args": ["--in=C:\\temp"]}}', "(?s)args.0.. holds.*twice"),
        ("{“servers”: {}}", "straight double quotes"),
        ('{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', '"a" is given twice'),
        ('{"servers": {"a": {"command": "x"}}, "servers": {}}', '"servers" is given twice'),
        ('{"servers": {"a": {"command": "x", "env": {"K": 1, "K": 2}}}}', '"env.K" is given twice'),
        ('{"a": {"command": "x"}, "a": {"command": "y"}}', '"a" is given twice'),
    ],
)
def test_a_broken_file_is_named_with_the_cause(read, text, words):
    with pytest.raises(TercelConfigError, match=words) as caught:
        read(text)
    assert "mcp.json" in caught.value.message


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({}, 'either "command" or "url"'),
        ({"command": "x", "url": "http://h"}, 'either "command" or "url"'),
        ({"command": ["x"]}, '"command" must be text'),
        ({"command": "x", "args": "-v"}, '"args" must be a list'),
        ({"command": "x", "args": ["a", {}]}, '"args[1]" must be text'),
        ({"command": "x", "env": ["A=1"]}, '"env" must be an object'),
        ({"command": "x", "env": {"A": "${NOT_SET_HERE}"}}, '"env.A" needs the environment var'),
        ({"command": "x", "env": {"A": "${input:api-key}"}}, '"env.A" uses ${input:api-key}'),
        ({"command": "x", "disabled": "false"}, '"disabled" must be true or false'),
        ({"command": "x", "disable": True}, 'did you mean "disabled"'),
        ({"command": "x", "timeout": 0}, '"timeout" must be a positive'),
        ({"command": "x", "type": "sse"}, '"type" must be "stdio" with "command"'),
        ({"url": "http://h", "type": "ws"}, '"type" must be'),
        ({"url": f"ftp://me:{SECRET}@h"}, '"url" is not an http'),
        ({"url": "http:///mcp"}, '"url" has no host'),
        ({"url": "http://h", "headers": {"Key": f"a\n{SECRET}"}}, '"headers.Key" must be one line'),
        ({"url": "http://h", "headers": {f"Key: {SECRET}": ""}}, '"headers" has a name'),
    ],
)
def test_a_mistake_is_named_with_its_server_and_key(entry, words):
    with pytest.raises(TercelConfigError, match=re.escape(words)) as caught:
        MCPTools(config(fine={"command": "x"}, mine=entry))
    assert 'server "mine"' in caught.value.message
    assert SECRET not in str(caught.value)


def test_a_disabled_server_is_not_even_checked():
    servers = config(a={"disabled": True, "url": "${NOT_SET_HERE}"}, b={"enabled": False})
    assert read_servers(servers) == []


def test_variables_are_filled_in_once(monkeypatch):
    monkeypatch.setenv("WORD", "${OTHER}")
    monkeypatch.setenv("BLANK", "")
    args = ["${WORD}", "<${env:WORD}>", "${BLANK:-a:b}", "${env:NOT_SET_HERE:-}", "$WORD", 8, True]

    filled = one(command="x", args=args).place.args

    assert filled == ["${OTHER}", "<${OTHER}>", "a:b", "", "$WORD", "8", "true"]


def test_arguments_may_use_the_entrys_own_variables(monkeypatch):
    monkeypatch.setenv("OURS", "ours")
    env = {"AUTH_HEADER": "Bearer ${OURS}", "OURS": "its"}
    args = ["--header", "Authorization:${AUTH_HEADER}", "${OURS}", "${env:OURS}"]

    filled = one(command="x", args=args, env=env).place.args

    assert filled[1:] == ["Authorization:Bearer ours", "its", "ours"]


def test_a_key_that_mcp_remote_fills_in_stays_off_the_command_line():
    args = ["mcp-remote@1", "${URL}", "--header", "Authorization:${AUTH_HEADER}"]

    place = one(command="npx", args=args, env={"AUTH_HEADER": SECRET, "URL": "http://h"}).place

    assert place.args[1:] == ["http://h", "--header", "Authorization:${AUTH_HEADER}"]
    assert place.env["AUTH_HEADER"] == SECRET


def test_folders_start_at_the_workspace(tmp_path):
    (tmp_path / ".vscode").mkdir()
    entry = {
        "command": "x",
        "cwd": "sub",
        "args": ["${workspaceFolder}", "${workspaceFolderBasename}${/}"],
    }
    (file := tmp_path / ".vscode/mcp.json").write_text(json.dumps(config(a=entry)))

    place = read_servers(file)[0].place

    assert (place.cwd, place.args) == (tmp_path / "sub", [str(tmp_path), tmp_path.name + os.sep])


@pytest.mark.parametrize(
    ("entry", "is_sse"),
    [
        ({"url": "http://h/sse?k=1"}, True),
        ({"url": "http://h/sse", "type": "streamable-http"}, False),
        ({"serverUrl": "http://h/events", "transport": "SSE"}, True),
        ({"httpUrl": "http://h/mcp"}, False),
    ],
)
def test_the_transport_is_as_written_or_as_the_path_suggests(entry, is_sse):
    assert one(**entry).place.is_sse is is_sse


@pytest.mark.parametrize("key", ["url", "serverUrl", "httpUrl"])
def test_a_server_at_the_top_level_may_have_any_key_for_its_url(key):
    (server,) = read_servers({"web": {key: "http://h/mcp"}})
    assert (server.name, server.place.target) == ("web", "/mcp")


def test_a_secret_variable_in_a_urls_path_is_a_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    server = one(url="http://h/${MY_TOKEN}/mcp")
    assert server.secrets == [SECRET] and SECRET not in repr(server)


@pytest.mark.parametrize(
    "args",
    [
        ["--password", SECRET],
        [f"--api-key={SECRET}", "data"],
        ["-e", f"GITHUB_TOKEN={SECRET}"],
        ["--header", SECRET],
        [f"postgresql://app:{SECRET}@db/shop"],
        ["--no-auth", "--token", SECRET],
    ],
)
def test_a_secret_that_is_written_in_the_arguments_is_a_secret(args):
    assert one(command="server", args=["--port", "80", *args]).secrets == [SECRET]


def test_a_password_in_a_variables_url_is_a_secret():
    assert one(command="server", env={"DB": f"mysql://a:{SECRET}@db"}).secrets == [SECRET]


def test_a_whole_command_line_is_split():
    place = one(command='npx -y "my server"').place
    assert (place.command, place.args) == ("npx", ["-y", "my server"])


@pytest.mark.parametrize("written", [30, "30", 30_000])
def test_a_timeout_may_be_seconds_or_milliseconds(written):
    assert one(command="x", timeout=written).timeout_seconds == 30


def test_keys_that_have_no_effect_are_warned_of(caplog):
    one(command="x", envFile=".env", autoApprove=["a"], headers={"A": "b"})
    assert [re.findall(r'"(\w+)" is', text) for text in caplog.messages] == [
        ["envFile"],
        ["headers"],
    ]


def test_files_may_repeat_a_server_but_not_redefine_it():
    first = config(a={"command": "x"})
    assert len(read_servers([first, first])) == 1
    with pytest.raises(TercelConfigError, match='two different MCP servers are named "a"'):
        read_servers([first, config(a={"command": "y"})])
