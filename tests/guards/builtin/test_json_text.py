import json

from tercel.guards import PersonalDataOrbital, SecretsOrbital, check


def test_redaction_leaves_an_escape_before_an_address_whole():
    text = check(json.dumps({"a": "hi\nada@example.com"}), PersonalDataOrbital()).text
    assert json.loads(text) == {"a": "hi\n[EMAIL]"}


def test_a_password_of_digits_is_found_after_a_colon():
    assert check("password: 123456789", SecretsOrbital()).text == "password: [CREDENTIAL]"
