import string
import subprocess
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangwatch_agent.base.masking import Masker
from support.programs import seeded

RANDOM = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


@pytest.mark.parametrize("secret", [RANDOM, "hf_" + "abcdEFGH" * 3, "AKIA" + "ABCD" * 4])
def test_a_secret_is_known_by_its_looks(secret):
    assert Masker().prose(f"ValueError: {secret} is invalid") == "ValueError: *** is invalid"


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'input_ids'",
        "DistStoreError: wait timeout after 1000ms, key: default_pg/0//cpu//0/1",
        'RuntimeError: Missing key(s) in state_dict: "layer1.0.conv1.weight"',
        "ValueError: max_tokens=4096 and eos_token_id: 50256 do not fit",
        "RuntimeError: NaN in the forward pass: layer 3, backward_pass=False, bypass=True",
        "HTTPError: 401 for url: https://hub.example:8443/api/model@v2?page=2&full=true",
        "OSError: no Authorization header was sent by bob@example.org",
        "RuntimeError: worker got sig=9. Did you mean x=1?",
    ],
)
def test_ordinary_errors_are_untouched(text):
    assert Masker().prose(text) == text


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Authorization: token @@ was refused", "Authorization: token *** was refused"),
        ("Proxy-Authorization: Negotiate @@", "Proxy-Authorization: Negotiate ***"),
        ("authorization: Homemade @@, retrying", "authorization: ***, retrying"),
        ("Authorization: @@", "Authorization: ***"),
        ('Authorization: Digest nc=1, response="@@" failed', "Authorization: Digest *** failed"),
        ("{'Authorization': 'Key id @@', 'a': 'b'}", "{'Authorization': 'Key ***', 'a': 'b'}"),
        ("[(b'authorization', b'token @@')]", "[(b'authorization', b'token ***')]"),
        ("X-Auth-Token: Token @@", "X-Auth-Token: Token ***"),
        ("Cookie: theme=dark; sid=@@ expired", "Cookie: *** expired"),
        ("Invalid header value b'token @@\\n'", "Invalid header value b'token ***'"),
        ("cannot reach https://@@@host/repo", "cannot reach https://***@host/repo"),
        ("https://@@:x-oauth-basic@host/", "https://***@host/"),
        ("redis://:a/b@@@@host:6379/0", "redis://***@host:6379/0"),
        ("403 for https://host/a?sv=2&sig=@@%3D", "403 for https://host/a?sv=2&sig=***"),
        ("with url: /blob?code=@@ (timed out)", "with url: /blob?code=*** (timed out)"),
        ("https://host/a?@@", "https://host/a?***"),
        ("Server=db;Uid=me;Pwd=@@;", "Server=db;Uid=me;Pwd=***;"),
        ("mysql --password @@ -h db failed", "mysql --password *** -h db failed"),
        ("args=['up', '--api-key', '@@']", "args=['up', '--api-key', '***']"),
        ("bad {'user': 'me', 'pass': '@@'}", "bad {'user': 'me', 'pass': '***'}"),
    ],
)
def test_credentials_in_an_error_are_masked(text, masked):
    assert Masker().prose(text.replace("@@", "opensesame", 1)) == masked


@pytest.mark.parametrize(
    "name",
    ["DB_PASS", "SSHPASS", "MYSQL_PWD", "PWD", "DB_PW", "S3_CRED", "CREDS", "REDIS_AUTH", "GH_PAT"],
)
@pytest.mark.parametrize("value", ["opensesame", "-dash-first", "ab12", "/Xy9/Q+z"])
def test_the_value_of_a_secret_variable_is_masked_in_an_error(name, value):
    masked = Masker.for_process([], {name: value}).prose(f"login with {value} failed")
    is_the_shells_folder = name == "PWD" and value.startswith("/")
    assert masked == f"login with {value if is_the_shells_folder else '***'} failed"


def test_a_given_secret_is_known_when_escaped_or_taken_out_of_its_url():
    masker = Masker.for_process([], {"DB_PASS": "a b\\c/d", "STORE": "s3://me:open%21now@host"})
    assert masker.prose("'a b\\\\c/d' a%20b%5Cc%2Fd open!now") == "'***' *** ***"


def test_switches_and_short_secrets_leave_other_words_whole():
    given = {"USE_AUTH": "false", "AUTH_MODE": "default", "DB_PASS": "rank", "N_PASS": "2"}
    text = "false is the default on 2 ranks"
    assert Masker.for_process([], given).prose(text) == text


def test_a_quoted_secret_in_an_error_is_masked_whole():
    assert Masker().prose("bad {'password': 'two words'}") == "bad {'password': '***'}"


def test_secrets_that_the_process_was_given_are_masked_anywhere():
    masker = Masker.for_process(
        ["train.py", "--db-password", "opensesame", "--token=letmein", "hub.secret=swordfish"],
        {"WANDB_API_KEY": "plainword"},
    )
    assert masker.name("/opensesame/letmein/swordfish/plainword.py") == "/***/***/***/***.py"


def test_paths_and_switches_with_secret_names_do_not_spoil_the_stacks():
    masker = Masker.for_process(
        ["python", "--use-auth-token", "train.py", "--no-auth", "--output", "--sort-key", "length"],
        {
            "PWD": "/home/me/Project",
            "OLDPWD": "/home/me/Pro",
            "SSH_AUTH_SOCK": "/home/me",
            "GOOGLE_APPLICATION_CREDENTIALS": "/home/me/",
            "TOKENIZERS_PARALLELISM": "Project",
        },
    )
    text = "/home/me/Project/train.py --output length"
    assert masker.name(text) == text


@pytest.mark.parametrize(
    "piece",
    [
        "a",
        "a1",
        " ",
        '"',
        "\\",
        '"\\',
        "token",
        "token_",
        "key=",
        "a:",
        "://a:",
        "A",
        "'a',",
        "-",
        "?",
        "&a=",
        "://",
        "Cookie: a=",
        "auth: '",
    ],
)
def test_hostile_text_takes_no_time(piece):
    text, started = piece * (2100 // len(piece)), time.process_time()
    for opening in ("", "token = ", '"', "#"):
        Masker().prose(opening + text)
    assert time.process_time() - started < 0.5


@seeded
@given(st.text(), st.text(), st.text(string.ascii_letters + string.digits, min_size=6))
def test_a_known_secret_survives_in_no_surroundings(before, after, secret):
    masker = Masker([secret])
    for mask in (masker.path, masker.name, masker.prose):
        assert secret not in mask(before + secret + after)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (["mysql", "-pcorrect horse"], "['mysql', ***]"),
        (("mysql", "it's correct"), "('mysql', ***)"),
        ("curl -u 'me:correct horse' host", "curl ***"),
        ("X=correct deploy", "***"),
        (["nvidia-smi"], "['nvidia-smi']"),
        ("nvidia-smi", "nvidia-smi"),
    ],
)
def test_a_failed_command_keeps_only_its_program(command, shown):
    failed = Masker().prose(str(subprocess.CalledProcessError(3, command)))
    assert failed == f"Command '{shown}' returned non-zero exit status 3."
    late = Masker().prose(str(subprocess.TimeoutExpired(command, 5)))
    assert late == f"Command '{shown}' timed out after 5 seconds"


WORKER_ERROR = """\
PermissionError: Caught PermissionError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/job/data.py", line 9, in __getitem__
    return fetch(batch["url"], "battery staple")
  File "/job/data.py", line 5, in fetch
    sign_in("admin", "correct horse")  # or tr0ub4dor
PermissionError: correct horse was refused"""


@pytest.mark.parametrize("line_break", ["\n", "\\n"])
def test_a_traceback_inside_an_exception_has_its_source_masked(line_break):
    masked = Masker().prose(WORKER_ERROR.replace("\n", line_break))
    assert masked.split(line_break)[2:] == [
        '  File "/job/data.py", line 9, in __getitem__',
        '    return fetch(batch["url"], "…")',
        '  File "/job/data.py", line 5, in fetch',
        '    sign_in("…", "…")',
        "PermissionError: *** was refused",
    ]


@pytest.mark.parametrize(
    ("name", "masked"),
    [
        ("upload https://me:opensesame@host/a", "upload https://***@host/a"),
        ("/cache/shard-3.tar?sig=opensesame", "/cache/shard-3.tar?sig=***"),
        ("/mnt/password=opensesame", "/mnt/password=***"),
        ("loss/hf_" + "abcdEFGH" * 3, "loss/***"),
        (f"/cache/{RANDOM}/epoch=3-step=900.ckpt", None),
        ("/home/sk-learn-experiments/data", None),
        ("socket to 10.0.0.7:29500", None),
        ("Thread-1 (_pin_memory_loop)", None),
    ],
)
def test_a_name_loses_its_credentials_and_nothing_else(name, masked):
    assert Masker().name(name) == (masked or name)
