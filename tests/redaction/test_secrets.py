import ast
import time
import timeit

import pytest
import secret_corpus

from pytest_torchcrash import redaction
from pytest_torchcrash.redaction import credentials


def redacted(value, field="output"):
    return redaction.redact({field: value})[0][field]


@pytest.mark.parametrize("name", ["secrets", "second_secrets", "third_secrets"])
def test_no_part_of_a_planted_secret_stays(name):
    cases = secret_corpus.planted(name)
    assert len(cases) > 20
    assert [case.form for case in cases if case.is_in(redacted(case.text))] == []


@pytest.mark.parametrize("name", ["evidence", "second_evidence", "third_evidence"])
def test_evidence_stays_whole(name):
    cases = secret_corpus.lines(name)
    assert len(cases) > 20
    assert [redacted(text) for text in cases] == cases


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("│ api_key │ abc │", "│ api_key │ <secret> │"),
        ("password: open the door\nKilled", "password: <secret>\nKilled"),
        ("DB_PASSWORD=abc python train.py", "DB_PASSWORD=<secret> python train.py"),
        ("Uid=sa;Pwd=abc123;Encrypt=yes", "Uid=sa;Pwd=<secret>;Encrypt=yes"),
        ("password: |\n  abc\nlr: 0.1", "password: |\n  <secret>\nlr: 0.1"),
        ("sshpass -p abc ssh -p 2222 far", "sshpass -p <secret> ssh -p 2222 far"),
        ("?api_key=" + "a1B" * 200 + "&page=2", "?api_key=<secret>&page=2"),
    ],
)
def test_what_stands_around_a_secret_stays(text, expected):
    assert redacted(text) == expected
    assert redacted(expected) == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            ["docker", "login", "-u", "bob", "-p", "a b", "hub"],
            "docker login -u bob -p <secret> hub",
        ),
        (["mysql", "-pabc", "shop"], "mysql -p<secret> shop"),
        (["aws", "configure", "set", "secret_key", "a b"], "aws configure set secret_key <secret>"),
        (["ssh", "-p", "2222", "far"], "ssh -p 2222 far"),
    ],
)
def test_a_recorded_command_is_read_across_its_arguments(command, expected):
    assert " ".join(redacted(command, "command")) == expected


def test_a_script_loses_strings_and_never_code():
    code = 'given = input("Password: ") + "x"\napi_keys = [first1, "{}"]\npassword = given\n'
    after = redacted(code.format("abc123"), "text")
    assert after == code.format("<secret>")
    assert len(ast.parse(after).body) == 3


@pytest.mark.parametrize(
    "unit",
    ["token=", "password:\n ", "a,password,b\n", "password=['a',", "mysql', '", "name: key\n#\n"],
)
def test_eight_times_the_text_takes_about_eight_times_as_long(unit):
    def seconds(repeats):
        def search():
            return list(credentials.find(unit * repeats, is_code=False))

        return min(timeit.repeat(search, timer=time.process_time, repeat=3, number=1))

    assert seconds(1600) < 24 * seconds(200) + 0.05  # a square law would give 64


@pytest.mark.parametrize(
    "form",
    [
        'password: Optional[str] = field(default="swordfish")',
        'secret = os.environ.get("SECRET") or "swordfish"',
        'user, password = given, "swordfish"',
        'Minio("storage", "admin", "Sw0rd!fish")',
        'add_argument(\n    "--password",\n    default="swordfish",\n)',
    ],
)
def test_a_chosen_password_goes_from_everyday_python(form):
    assert "fish" not in redacted(form, "text")


@pytest.mark.parametrize(
    "code",
    [
        'load("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", token=token, variant="bf16-v2")',
        f'load("x", revision="{"3f9a" * 10}")',
        'getattr(transformers, "Wav2Vec2ForSequenceClassification")',
        'symbol = "_ZN3c104impl8GPUTrace13gpuTraceStateE"',
        'password = read("secrets/db1.txt")\nmodel = "ResNet50"',
    ],
)
def test_names_of_models_symbols_and_revisions_stay_in_code(code):
    assert redacted(code, "text") == code


@pytest.mark.parametrize(
    "text",
    [
        "tried to allocate 4111111111111111 bytes",
        "Thread 140234567890123, index 4607182418800017408, id 4111111111111112",
        "2026-12-25 08:28:59 +0100, sizes 128-64-1024x, 535.104.05",
    ],
)
def test_large_numbers_that_are_nobodys_stay(text):
    assert redacted(text) == text
