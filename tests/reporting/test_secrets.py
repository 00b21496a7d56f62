"""No secret reaches a report, a message, a piece of advice or a command line."""

import json

import pytest

from safelaunch.base import redact

HIDDEN = [
    'wandb.login(key="§")',
    'login("§")',
    "os.environ['HF_TOKEN'] = '§'",
    'post(json={"password": f"§"})',
    '{"user": "me", "password": §}',
    '"{\\"apiKey\\": \\"§\\"}"',
    'get("https://§@host/x")',
    "postgresql://§@db:5432/runs",
    "https_proxy=§@proxy:3128",
    "GET https://host/a?download=1&token=§&b=2 failed",
    "url: /x?X-Amz-Credential=§&X-Amz-Signature=§",
    "https://x.blob.core.windows.net/c?sv=2&sig=§",
    "https://host/v1?key=§",
    "Authorization: Bearer §",
    "headers={'Authorization': '§'}",
    "host=db password=§ port=5432",
    "password: §",
    "PASSWORD = §",
    "train.py --accessKey § --lr 1",
    "train.py --hf-token=§",
    "train.py --db_pass '§'",
    "train.py wandb.api_key=§",
    "https://hooks.slack.com/services/§",
    "Server=db;Uid=me;Pwd=§;",
    "curl -s -u me:§ https://host/a.tar",
    "sshpass -p § scp a b",
    "Command '['sshpass', '-p', '§', 'ssh']' failed",
    "['hf', 'login', '--token', '§']",
    "[('Authorization', '§')]",
    "Authorization: Token §",
]
NEAR_A_NAME = [
    'os.environ.setdefault("WANDB_API_KEY", "§")',
    'parser.add_argument("--api_key", default="§")',
    'get(url, auth=("me", "§"))',
    'api_key: str = "§"',
    "Command '['wandb', 'login', '§']' returned non-zero exit status 1.",
    "Incorrect API key provided: §.",
]
SHOWN = [
    'load(tokenizer="gpt2", token=token); a@b',
    "train.py --max_new_tokens=512 --max-tokens 64 --pad_token_id 0 --tokenizer gpt2 --keys a",
    "login(token=args.token, key=None)",
    "sorted(items, key=len, sort_key=lambda each: each)",
    "KeyError: 'weight'; missing key: bias",
    'Missing key(s) in state_dict: "weight"',
    "hf_hub_download(repo); hf_quantization",
    "if token == eos_token or bypass==1:",
    "TOKENIZERS_PARALLELISM=false PWD=/home/u tcp://n1:29500?rank=0",
    "train.py --use-auth --devices 2",
    "train.py --eos_token </s> --max_token 100000 --metric_key eval_loss",
    "size mismatch for cls_token: copying a param; Failed to refresh token: Connection refused",
    "full_key: learning_rate; no file runs/sk-learn-baseline-with-long-name-2024/model.pt",
]


@pytest.mark.parametrize("secret", ["1234", "9s3cR3t"])
@pytest.mark.parametrize("text", HIDDEN)
def test_a_secret_is_known_by_its_place(text, secret):
    hidden = redact.text(text.replace("§", secret))
    assert hidden == redact.text(hidden) == text.replace("§", "(hidden)")


@pytest.mark.parametrize("text", NEAR_A_NAME)
def test_what_looks_like_a_key_is_hidden_near_a_secrets_name(text):
    assert redact.text(text.replace("§", "Zq7madeUp4Kx9w")) == text.replace("§", "(hidden)")


def test_a_variable_that_the_script_has_set_is_hidden_in_its_error(launch, script):
    script("""
        import os
        os.environ["DB_PASSWORD"] = value = "".join(reversed("t3rc3s"))
        raise ValueError(f"refused {value!r}")
    """)
    job = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(1)
    assert job.report["summary"].endswith("refused '(hidden)'")


@pytest.mark.parametrize("start", ["hf_", "sk-", "ghp_", "AKIA"])
def test_a_secret_is_known_by_its_shape(start):
    assert redact.text(f"refused {start}{'AB12' * 4}.") == "refused (hidden)."


@pytest.mark.parametrize("text", SHOWN)
def test_what_is_no_secret_is_shown(text):
    assert redact.text(text) == text
    assert not text.startswith("train.py") or redact.words(text.split()) == text.split()


def test_a_word_of_a_command_is_hidden_whole():
    words = ["--password", "a b", "--token=a&b", "--lr", "1"]
    assert redact.words(words) == ["--password", "(hidden)", "--token=(hidden)", "--lr", "1"]


def test_nothing_that_a_failed_job_leaves_or_sends_has_one(launch, script, tmp_path):
    script("""
        import os, sys
        sys.stderr = None  # What the script prints is its own.
        values = [os.environ["MY_API_KEY"], os.environ["DB_PASSWORD"], sys.argv[2]]
        raise ValueError(f"no devices for {values}" + "." * 120 + " x?token=s3cr3t")
    """)
    words = ["--run-dir", "run", "--notify", "tee told", "--env", "DB_PASSWORD=s3cr3t-two"]
    words += ["train.py", "--hf-token", "s3cr3t&three", "--password", "4711", "--devices", 2]
    env = {"MY_API_KEY": "s3cr3t-one"}
    job = launch(*words, env=env).ends_with(1)
    assert "train.py --hf-token '(hidden)'" in job.report["fix"] and "no devices" in job.err
    texts = [job.err, launch("--dry-run", *words, env=env).ends_with(0).out]
    texts += [path.read_text() for path in (tmp_path / "told", *tmp_path.glob("run/*"))]
    assert len(texts) == 5 and not any("s3cr3t" in each or " 4711" in each for each in texts)
    assert "4711" not in json.dumps(job.report["command"])


def test_a_line_of_the_script_is_shown_without_its_secrets(launch, script, tmp_path):
    launch("--devices", 2, "--run-dir", "run", script("1 / 0; login('s3cr3t')")).ends_with(1)
    assert "1 / 0; login('(hidden)')" in (tmp_path / "run/report.txt").read_text()


@pytest.mark.cluster
def test_srun_gets_no_value_of_env_on_its_command_line(lab, sbatch, script):
    script("import os, time\nprint(os.environ['A'], os.environ['B'], flush=True)\ntime.sleep(9999)")
    job = sbatch("-N2", "safelaunch --env 'A=s3cr3t one' --env=B=two train.py")
    job.prints("s3cr3t one two\n", 2)
    pids = [*lab.pids("n1", "srun"), *lab.pids("n2", "")]
    lines = [open(f"/proc/{pid}/cmdline").read() for pid in pids]
    assert sum("train.py" in each for each in lines) > 2 and "s3cr3t" not in "".join(lines)


@pytest.mark.parametrize("key", ["eyJhbGciOiJub25lIn0.eyJzdWIiOiIxIn0.c2ln", "AIzaSy" + "Ab3" * 11])
def test_a_json_web_token_and_a_google_key_are_hidden(key):
    assert redact.text(f"rejected {key} again") == "rejected (hidden) again"
