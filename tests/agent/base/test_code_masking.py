"""A literal is shown only where it is known to be harmless, and all code stays."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hangwatch_agent.base.code_masking import mask_code
from support.nodes import find_python
from support.paths import ROOT
from support.programs import seeded


def masked(text):
    return "\n".join(mask_code(text.split("\n")).lines)


HIDDEN = [
    'sign_in("@@", "@@")',
    'connect(host, "@@", timeout=5)',
    'value = "@@"',
    "value = rb'@@'",
    'value = """@@"""',
    'values = ["@@", "@@"]',
    'values = {"@@", "@@"}',
    'return ["@@"]',
    'settings = {"user": "@@"}',
    'os.environ["HF_TOKEN"] = "@@"',
    'os.environ.get("PGPASSWORD", "@@")',
    'settings.get("user", "@@")',
    'post(url, json={"token": "@@"})',
    'wandb.login(key="@@")',
    'for guess in ("@@", "@@"):',
    'run("@@" "@@")',
    'table["@@" "@@"]',
    'table["@@" + name]',
    'table[b"@@"]',
    'print(f"@@{loss.item():.3f}@@{step!r}")',
    "print(f\"{open_vault('@@')}\")",
    'print(f"{today:@@}")',
    'if password == "@@":',
    'if "@@" != args.api_key:',
    'if os.environ["DB_PASS"] == "@@":',
    'if getpass() in ("@@", "@@"):',
    'if token.startswith("@@"):',
    'API_KEYS = {"@@": user}',
    'passwords["@@"] += 1',
    'login(mode="@@")',
    'users["@@"]',
    'vault.get("@@")',
    'self.user_db[realm].pop("@@")',
    'open_keyring().entries["@@"]',
    'ACCOUNTS = {"@@": 1, "@@": 2}',
    'if "@@" not in self.users:',
]


@pytest.mark.parametrize("secret", ["correct horse", "opensesame", "hunter22"])
@pytest.mark.parametrize("line", HIDDEN)
def test_a_literal_is_hidden_and_nothing_else(line, secret):
    assert masked(line.replace("@@", secret)) == line.replace("@@", "…")


@pytest.mark.parametrize(
    "line",
    [
        'loss = model(batch["input_ids"], batch["labels"])',
        'state["layer1.0.conv1.weight"], frame["a", "top5"] = 1, 2',
        'self.log("val/acc@1", loss, sync_dist=True, reduce_fx="mean")',
        'self.log(f"{stage}_loss", loss)',
        'self.log_dict({"trainLoss": a, "lr": b})',
        'if mode == "pretrain" or "debug" not in flags:',
        'if split in ("dev", "holdout") and name.endswith(".bias"):',
        'if key == "val_loss":',
        'x.to("cuda"), y.to(f"cuda:{rank}"), z.to("cuda:0")',
        'dist.init_process_group("nccl", init_method="env://")',
        'DataLoader(data, multiprocessing_context="spawn")',
        'with open(path, "rb") as file:',
        'print(", ".join(names), end="\\n")',
        'if __name__ == "__main__":',
        'if int(os.environ.get("SLURM_PROCID", "0")) == 0:',
        'if getattr(args, "is_master", False) and hostname != "":',
        'if os.environ["RANK"] == "0" and token: login(token)',
        'if os.environ["RANK"] == "0": login(token)',
        'dist.barrier(groups["tp_group"])',
        'log_on_rank0(tokens["labels"], tokenizer.pad_token == "pad")',
        "print(f\"{loss.item():.3f} {batch['ids'][1:3]} {a != b}\")",
        "time.sleep(86400)",
        'a["val/loss"], a["layer1"], a["fp16"], a["top5_acc"], a["deepspeed_stage_2"], a["cuda:0"]',
        'run(a["val-top1-acc"], a["content-type"], precision="bf16-mixed")',
        'users = batch["users"]',
        'model(users, batch["items"]), user["age"]',
        'if "labels" in batch and users:',
    ],
)
def test_what_is_known_to_be_harmless_stays(line):
    assert masked(line) == line


@pytest.mark.parametrize("place", ['table["@@"]', 'if entered == "@@":', 'self.log("@@", 1)'])
@pytest.mark.parametrize(
    "secret",
    [
        "9f8e7d6c5b4a39281706f5e4d3c2b1a0",
        "hf_" + "abcdEFGH" * 3,
        "AKIA" + "ABCD" * 4,
        "Tr0ub4dor",
        "xKqPzLmW",
        "p@ss!word",
        "summer2024",
        "correct horse",
        "correct-horse-battery",
        "Correct-Horse7-Battery-42",
        "s3://me:word@host",
    ],
)
def test_what_looks_like_a_secret_is_hidden_in_a_harmless_place_too(place, secret):
    assert masked(place.replace("@@", secret)) == place.replace("@@", "…")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('if entered == "hunter2":', 'if entered == "…":'),
        ('password = given or "test"', 'password = given or "…"'),
        ('if password == "master":', 'if password == "…":'),
        ("sign_in(user, 480151, 3)", "sign_in(user, …, 3)"),
        ("dist.barrier()  # the password is swordfish", "dist.barrier()"),
        ('run("#")  # "', 'run("#")'),
    ],
)
def test_common_words_numbers_and_comments_can_be_secrets(line, expected):
    assert masked(line) == expected


FILES = {
    "a string of several lines": (
        'run("""horse\n  horse = 1\n  horse""", batch["x"])\nwait()',
        'run("""…\n\n  """, batch["x"])\nwait()',
    ),
    "fields in such a string": (
        'run(f"""horse\n  horse {loss.item()} {{horse}}\n""")',
        'run(f"""…\n  {loss.item()}…\n""")',
    ),
    "characters of several bytes": (
        'é = run("""日本語😀\nhorse""", """\n日本語😀 horse""", wait())',
        'é = run("""…\n""", """…\n""", wait())',
    ),
    "a string continued with a backslash": ("run('horse\\\nhorse', 1)", "run('…\n', 1)"),
    "a name on an earlier line": (
        'ok = (\n    password  # horse\n    == "horse"\n)\nok = password \\\n    == "horse"',
        'ok = (\n    password\n    == "…"\n)\nok = password \\\n    == "…"',
    ),
    "a call of several lines": (
        'self.log(\n    "val_loss",\n    "horse"\n    "horse",\n)',
        'self.log(\n    "val_loss",\n    "…"\n    "…",\n)',
    ),
    "wrong indentation": (
        'if a:\n        b("horse")\n    c["x"]',
        'if a:\n        b("…")\n    c["x"]',
    ),
    "a quote that is not closed": ('run("horse)\nwait(a["x"])', 'run(…\nwait(a["x"])'),
    "a long string that is not closed": ('wait()\nrun("""horse\nhorse', "wait()\nrun(…\n"),
    "brackets that do not match": ('a("horse"))\nb["x"]\nc(', 'a("…"))\nb["x"]\nc('),
    "the end of a string, alone": ('correct horse""", wait())', "…"),
    "the middle of a string, alone": ("the horse {wait()}", "…"),
}
NEWER = [
    'print(f"{vault("horse")} horse")\nwait(a["x"])',
    'print(f"{vault("(horse")}", """\nhorse\n""")\nwait(a["x"])',
    'print(f"{{}} {vault("it\'s # horse")}")\nwait(a["x"])',
    'print(f"horse {\n    vault("horse")\n} horse")\nwait(a["x"])',
    'print(t"{vault("horse")} horse", rt"horse")\nwait(a["x"])',
    'type Pair[T] = make(T, "horse")\nwait(a["x"])',
    'run(a\r"horse")\nwait(a["x"])',
    'run("horse\0")\nwait(a["x"])',
]


@pytest.mark.parametrize("version", ["ours", "3.10", "3.12", "3.13"])
def test_whole_files_are_masked_alike_by_the_tokenizer_of_each_python(version):
    program = (
        "import json, sys; from hangwatch_agent.base.code_masking import mask_code;"
        "json.dump([mask_code(lines).lines for lines in json.load(sys.stdin)], sys.stdout)"
    )
    texts = [text for text, _ in FILES.values()] + [line.replace("@@", "horse") for line in HIDDEN]
    done = subprocess.run(
        [sys.executable if version == "ours" else find_python(version), "-B", "-c", program],
        input=json.dumps([text.split("\n") for text in texts + NEWER]),
        env=os.environ | {"PYTHONPATH": f"{ROOT / 'agent'}:{ROOT / 'proto'}"},
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    results = ["\n".join(lines) for lines in json.loads(done.stdout)]
    expected = [text for _, text in FILES.values()] + [line.replace("@@", "…") for line in HIDDEN]
    assert results[: len(texts)] == expected
    for result in results[len(texts) :]:
        assert "horse" not in result and result.endswith('\nwait(a["x"])')


@pytest.mark.parametrize("module", [ast, subprocess, json.decoder])
def test_a_real_file_keeps_every_name_on_its_line(module):
    def names(text):
        nodes = ast.walk(ast.parse(text))
        return sorted((node.lineno, node.id) for node in nodes if isinstance(node, ast.Name))

    text = Path(module.__file__).read_text()
    assert names(masked(text).replace("…", "_")) == names(text)


@pytest.mark.parametrize(
    ("line", "secrets"),
    [
        ('password: str = "a b"', {"a b"}),
        ('connect("a host", password="a b")', {"a b"}),
        ('os.environ["HF_TOKEN"] = "a b"', {"a b"}),
        ('os.getenv("DB_PASS", "a b")', {"a b"}),
        ('login("a b", "none")', {"a b"}),
        ('load("a model", token=token)', set()),
        ('raise AuthError("timed out")', set()),
    ],
)
def test_the_values_that_are_given_to_a_secrets_name_are_told(line, secrets):
    assert mask_code([line]).secrets == secrets


@seeded
@given(st.text(), st.text(), st.sampled_from(["run({})", "x = [\n{},\n]", "if x == {}: pass"]))
def test_no_text_around_a_secret_lets_it_out_of_its_literal(before, after, place):
    assert "horse" not in masked(place.format(repr(f"{before}correct horse{after}")))


PIECES = ['"', "'", '"""', "f", "t", "{", "}", "(", ")", "[", "#", "\\", "\n", " ", "a", ":", "é"]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.characters(exclude_categories=["Cs"]), max_size=40))
def test_any_text_keeps_its_number_of_lines(pieces):
    lines = "".join(pieces).split("\n")
    assert len(mask_code(lines).lines) == len(lines)
