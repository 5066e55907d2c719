"""Every secret here is made of parts, so that no scanner takes this file for a leak."""

import base64

import pytest

from tercel import Agent
from tercel.guards import SecretsOrbital, check
from tercel.testing import ScriptedBackend

GUARD = SecretsOrbital()
BEGIN, END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))


def filler(length):
    return ("a1B2" * length)[:length]


def segment(text):
    return base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")


TOKENS = [
    *[("sk-", 48), ("sk-proj-", 120), ("sk-ant-api03-", 95), ("dckr_pat_", 27), ("ghp_", 36)],
    *[("github_pat_", 82), ("glpat-", 20), ("AIza", 35), ("gsk_", 52), ("hf_", 34), ("npm_", 36)],
    *[("pypi-AgE", 90), (f"SG.{filler(22)}.", 43), ("shpat_", 32), ("xoxb-1", 40), ("whsec_", 32)],
    *[("sk_test_", 24), ("AKIA" + "Z" * 16, 0), ("dop_v1_" + "0" * 64, 0)],
    ("hooks.slack.com/services/" + f"T{'0' * 8}/B{'0' * 8}/", 24),
]


@pytest.mark.parametrize(("prefix", "length"), TOKENS, ids=[one[:6] for one, _ in TOKENS])
def test_a_vendor_s_token_is_replaced_whole(prefix, length):
    assert check(f"Use {prefix}{filler(length)}.", GUARD).text == "Use [TOKEN]."


@pytest.mark.parametrize(
    ("around", "secret", "kind"),
    [
        ("a\n{}\nb", f"{BEGIN}\n{filler(64)}\n{filler(30)}==\n{END}", "PRIVATE_KEY"),
        ('"{}"', rf"{BEGIN}\n{filler(64)}\n{END}", "PRIVATE_KEY"),
        ("cut: {}", f"{BEGIN}\r\n{filler(64)}\r\n{filler(9)}", "PRIVATE_KEY"),
        ("It is {}.", ".".join([segment('{"alg":"HS256"}'), segment("{}"), filler(43)]), "JWT"),
        ("postgres://app:{}@localhost/db", "p@ss:word", "URL_PASSWORD"),
        ("redis://:{}@localhost", "abc", "URL_PASSWORD"),
        ("DB_PASSWORD={}\nA=1", "swordfish", "CREDENTIAL"),
        ("Server=a;uid=b;pwd={};", "/Xy9kLm2q", "CREDENTIAL"),
        ("Server=a;Pwd={};Port=1", "ab;c&d1", "CREDENTIAL"),
        ('{{"password": "{}", "a": 1}}', r"correct \" horse " * 9, "CREDENTIAL"),
        (r"{{\"password\": \"{}\"}}", "two words", "CREDENTIAL"),
        ("my password is {} ok", "hunter2", "CREDENTIAL"),
        ("apiKey: '{}'", filler(16), "CREDENTIAL"),
        ("?access_token={}&page=2", filler(300), "CREDENTIAL"),
        ("Authorization: Bearer {}.", filler(20), "CREDENTIAL"),
        ("Authorization: Basic {}", segment("someone:something") + "=", "CREDENTIAL"),
        *[
            (around, "swordfish", "CREDENTIAL")
            for around in (
                *["password: {}", "db:\r\n  Password: {}\r\n  port: 1", "passwd: {} host: db"],
                *["My password: {}, thanks", "psql --password {} -h db", "x --db-password '{}'"],
                *["mysql -u root -p{} shop", "sshpass -p {} ssh db", "docker login -u a -p {}"],
                *["curl -s -u ada:{} localhost", "redis-cli -a {} ping", "keytool -password {}"],
                *["<password>{}</password>", '<w:Password Type="a#b">\n  {}\n</w:Password>'],
                *["<dbPassword><![CDATA[{}]]></dbPassword>", '<add key="Password" value="{}"/>'],
            )
        ],
        ("run --api-key {} now", filler(16), "CREDENTIAL"),
        ("<ApiKey>{}</ApiKey>", filler(300), "CREDENTIAL"),
        ("<passphrase>{}</passphrase>", "correct horse battery", "CREDENTIAL"),
    ],
    ids=lambda value: value[:10].encode().hex(),
)
def test_a_secret_is_replaced_once_and_the_text_around_it_is_kept(around, secret, kind):
    redacted = around.format(f"[{kind}]")

    assert check(around.format(secret), GUARD).text == redacted
    assert check(redacted, GUARD).results[0].action == "allow"


@pytest.mark.parametrize(
    "text",
    [
        *["password = os.environ['DB_PASSWORD']", "login(password=password)", "PWD=/srv/app"],
        *[
            "password: ${DB_PASSWORD}",
            "api_key='<your key>'",
            "Password: required",
            "max_tokens=512",
        ],
        *["The secret is patience.", "next_page_token=" + filler(20), "if password == other1234:"],
        *["http://localhost:8080/a@b", "postgres://app:${PASSWORD}@db", "a bearer instrument's"],
        *["sk-learn-is-a-library-with-a-long-name", f"A key starts with {BEGIN}, as you know."],
        segment('{"page":2}') + ".abc.def",
        *["Password: must have eight letters", "def login(password: SecretStr, user: str):"],
        *["Reset your password: https://localhost/reset", "pwd: /home/ada", "token: expired"],
        *["Use the --password flag.", "--password PASSWORD", "psql --no-password shop"],
        *["login --password-stdin registry", "login --password --verbose", "mysql -p shop"],
        *["mkdir -p build/docs", "docker run --name mongo -p 27017:27017", "sort -u a:bcde"],
        *["Type login <password> and press enter", "<password/>text</a>", "<token>word</token>"],
        *["<password>${DB}</password>", f"<NextToken>{filler(20)}</NextToken>"],
        f"list --page-token {filler(20)}",
    ],
    ids=lambda text: text[:10].encode().hex(),
)
def test_talk_of_secrets_and_placeholders_pass(text):
    assert check(text, GUARD).text == text


HELP = """
To change your password: Settings, then Account
use --password prompt
**Password:** required
**Password:** at least 12 characters
**Forgot your password:** Click the link below.
To reset your password: click "Forgot password".
To reset your password: click, then wait.
To change your password: Settings.
To change your password: Settings
To change your password: "Settings", then "Account".
To change your password: `Settings > Account`
To change your password: Settings/Account/Security
Reset your password: example.com/reset
Forgot your password: support@example.com
If you forgot the password: sorry, we cannot recover it.
About your password: unfortunately, I cannot see it.
Here is how to reset a password: first, open the app.
Choose a strong password: long, unique and random.
One rule for a password: never, ever share it.
Change password: Settings, Account, Security
Password: case-sensitive
Password: min. 8 characters
Password: e.g. a long phrase
Password: yours
Password: (optional)
Password: [hidden]
Password: **required**
Password: _required_
Password: encrypted
Password: saved
Password: none.
password: boolean
Your password is 12-character minimum.
Your password is SHA-256 hashed.
Your password is AES-256 encrypted.
The token is base64-encoded.
The token is base64 encoded.
The API key is 32-character hex.
The secret is 256-bit.
The access token is OAuth2 based.
Token: OAuth2
If the password is "expired", reset it.
If the error for your password is "too short", add letters.
Pass --password followed by the value.
The --password setting is deprecated.
Use --password only in scripts.
Use --password interactively.
Omit --password entirely.
Add --password before the host.
--password specifies the password.
  --password PASS  The password
  --password    Prompt for a password
  -p, --password    Database password
Use `--password prompt` to be asked.
Use "--password " and then the value
Use --password [value]
Use --password=VALUE
Use --password=PASSWORD.
Run `mysql -u root -p` and type it.
Run "mysql -u root -p" and type it.
Run 'mysql -u root -p' and type it.
With docker login, -p exposes the password.
docker login -p warns you about it.
curl -u user:pass localhost
curl -u username:password.
Set `DB_PASSWORD=` in your `.env` file.
Set "password=" in the file, then "save".
At the "Password:" prompt, type it and press "Enter".
When you see `Password:`, type it.
When you see 'Enter password:' type it.
Set PASSWORD=$password
Authorization: Bearer YOUR_API_TOKEN
Authorization: Bearer ACCESS_TOKEN
Authorization: Basic base64-encoded-credentials
postgres://user:pass@host
postgres://USER:[password]@host
Last changed password: 2024-05-01
Password: N/A.
require_password: always
Trouble with your password: Help, then Contact.
Tips for your password: length, variety, uniqueness.
If you don't remember your password: relax, it is easy.
The CLI supports --password authentication.
Invalid password: retry.
Reset your password: https://example.com/v2/reset
The --password route is unsafe
--password hides the input
""".strip("\n").splitlines()


@pytest.mark.parametrize("text", HELP)
def test_help_text_passes(text):
    for around in ("{}", "Hello.\n{}\nAnything else?"):
        assert check(around.format(text), GUARD).text == around.format(text)


@pytest.mark.parametrize(
    "secret", ["sword" + "fish", "hunter" + "2", "p@ss" + "word!", "86" * 3, "xKq" * 7]
)
@pytest.mark.parametrize(
    "around",
    [
        *["To change your password: {}", 'Reset your password: "{}"', "use --password {} to go on"],
        *["I reset your password: {}, try it", "Your new password: {}, as agreed", "PASSWORD={}"],
        *["Please change my password: {}, thanks", "Enter password: {}", 'password = "{}"'],
        *["# To change the password\npassword: {}, user: a", "Run `mysql -p'{}'` now"],
        *['Set "password={}" there', "psql --password  {} shop", "the mysql -u a -p{} line"],
        *["**Password:** {}", "- **Password**: {}\n", "*password:* `{}` it is", "`password`: {}"],
        "__Password:__ {}",
    ],
)
def test_a_password_among_the_words_of_help_text_is_found(around, secret):
    assert check(around.format(secret), GUARD).text == around.format("[CREDENTIAL]")


@pytest.mark.parametrize("word", ["prompt", "Settings", "never", "actually", "butterfly"])
@pytest.mark.parametrize(
    "around",
    ["db:\n  password: {}\n", "[db]\npassword={}\n", "export DB_PASSWORD={}", "mysql -p{} shop"],
)
def test_a_word_of_prose_is_a_password_in_configuration(around, word):
    assert check(around.format(word), GUARD).text == around.format("[CREDENTIAL]")


@pytest.mark.parametrize("around", ['{{"password":"{}"}}', 'user="" password="{}"'])
def test_a_quoted_password_may_start_with_a_space(around):
    assert check(around.format(" two words"), GUARD).text == around.format("[CREDENTIAL]")


def test_kinds_choose_what_is_found():
    text = f"password=swordfish hf_{filler(34)}"

    assert check(text, SecretsOrbital(kinds=["token"])).text == "password=swordfish [TOKEN]"


def seen_by_the_model(result):
    def look() -> object:
        return result

    agent = Agent([look], model=ScriptedBackend(["[look()]"]), result_orbitals=[GUARD])
    return agent.run("Look").calls[0].result


@pytest.mark.parametrize(
    "holding",
    [
        lambda word: {"passwords": [word]},
        lambda word: {"password": {"value": word, "type": "plain"}},
        lambda word: {"password": {"old": word, "new": word}},
        lambda word: {"env": [{"name": "DB_PASSWORD", "value": word}]},
        lambda word: {"Key": "password", "Value": word},
    ],
)
def test_a_password_is_known_by_a_name_that_is_beside_it_or_above_it(holding):
    assert seen_by_the_model(holding("swordfish")) == holding("[CREDENTIAL]")


@pytest.mark.parametrize(
    "result",
    [
        {"password": {"type": "text", "description": "What opens the door"}},
        {"env": [{"name": "DB_USER", "value": "swordfish"}]},
        {"max_tokens": 409600, "tokens": ["sword", "fish"]},
    ],
)
def test_what_only_stands_near_such_a_name_is_kept(result):
    assert seen_by_the_model(result) == result
