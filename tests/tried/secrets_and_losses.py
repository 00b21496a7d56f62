"""Run `python tests/tried/secrets_and_losses.py [-v] [PART...]` with safelaunch on PATH.

It needs torch and psutil, and prints `ok` or `NOT OK` for each case. main() lists the parts.
"""

import contextlib
import http.server
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

# Every secret is made up. A case has @@ where the secret goes.
SECRET = "Zq7madeUp4Kx9w"
HEX = "5eed" * 10
HF = "hf_" + "madeUpKey" * 3 + "madeUpK"
RESULTS = []

SECRET_ARGUMENTS = [
    "--hf_token @@",
    "--hub_token=@@",
    "--use_auth_token @@",
    "--wandb-api-key @@",
    "--wandb_key @@",
    "--wandbKey @@",
    "--hf_auth @@",
    "--openai_key @@",
    "--comet-key @@",
    "--aws_secret_access_key @@",
    "--s3-access-key @@",
    "--db-pass @@",
    "--db_pwd @@",
    "--password 'two words @@'",
    "--password=-@@",
    "--api_keys first1key @@",
    "wandb.api_key=@@",
    "+wandb.key=@@",
    "++db.password=@@",
    "'db={user:me,password:@@}'",
    "'db.password=ab,@@'",
    "--trainer.logger.init_args.api_key @@",
    "--opts WANDB.API_KEY @@",
    """--storage_options '{"key": "me", "secret": "@@"}'""",
    "--db postgresql://me:@@@localhost/runs",
    "--db postgresql://me:p@ss@@@localhost/runs",
    "--db 'postgresql://me:a#@@@localhost/runs'",
    "--db redis://:@@@localhost:6379/0",
    "--data s3://AKIAMADEUP:ab/@@@bucket/train",
    "--dsn 'host=localhost user=me password=@@'",
    "--odbc 'Server=localhost;Uid=me;Pwd=@@;'",
    "--azure 'AccountName=me;AccountKey=@@==;EndpointSuffix=localhost'",
    "--data 'https://localhost/a.tar?X-Amz-Signature=@@&X-Amz-Expires=60'",
    "--data 'https://localhost/a.tar?sv=2022&sig=@@'",
    "--data 'pipe:curl -H \"Authorization: Bearer @@\" localhost/a.tar'",
    "--data 'pipe:curl -u me:@@ localhost/a.tar'",
    "--repo https://@@@localhost/me/repo.git",
    "--slack_webhook https://localhost/services/T0/B0/@@",
]
SECRET_LINES = [
    'wandb.login(key="@@")',
    'wandb.login(relogin=True, key="@@")',
    'login("@@")',
    'HfFolder.save_token("@@")',
    'load("org/model", token="@@")',
    'os.environ["WANDB_API_KEY"] = "@@"; load()',
    'load(os.environ.setdefault("WANDB_API_KEY", "@@"))',
    'load(os.getenv("DB_PASSWORD", "@@"))',
    'load(os.environ.get("HF_TOKEN") or "@@")',
    'parser.add_argument("--api_key", default="@@")',
    'boto3.client("s3", aws_secret_access_key="@@")',
    'requests.get(url, auth=("me", "@@"))',
    'requests.get(url, auth=HTTPBasicAuth("me", "@@"))',
    'requests.get(url, headers={"Authorization": "Bearer " + "@@"})',
    'requests.get(url, headers={"X-API-Key": "@@"})',
    'api_key: str = "@@"; load()',
    'load(password=r"@@")',
    'load(api_key=SecretStr("@@"))',
    'smtp.login("me@localhost", "@@")',
    'subprocess.run("wandb login @@", shell=True)',
    'subprocess.run(["wandb", "login", "@@"])',
    'subprocess.run(["hf", "auth", "login", "--token", "@@"])',
]
SECRET_ERRORS = [
    "Command '['wandb', 'login', '@@']' returned non-zero exit status 1.",
    "Command '['python', 'eval.py', '--api_key', '@@']' returned non-zero exit status 1.",
    "Command 'mysql -u me -p@@ runs' returned non-zero exit status 1.",
    "bad config {'db': {'password': '@@'}}",
    "bad config Namespace(lr=0.1, hf_token='@@')",
    "bad config\nwandb:\n  api_key: @@\n",
    'bad body "{\\"api_key\\": \\"@@\\"}"',
    "Invalid header value b'Bearer @@\\n'",
    "Incorrect API key provided: @@.",
    "Invalid API key: @@",
    "403 for url: https://localhost/a?access_token=@@",
    "could not parse mongodb+srv://me:@@@localhost/runs",
    "x" * 985 + " password=@@ " + "y" * 3000,
    "x" * 3000 + " password=@@ " + "y" * 988,
]
SECRET_VARIABLES = [
    "WANDB_API_KEY",
    "HF_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "PGPASSWORD",
    "MYSQL_PWD",
    "DB_PASS",
    "WANDB_KEY",
    "OPENAI_KEY",
    "KAGGLE_KEY",
    "AZURE_STORAGE_KEY",
    "GITHUB_PAT",
    "SLACK_WEBHOOK_URL",
]
PLAIN_ARGUMENTS = [
    "--max_tokens 4096 --max-new-tokens=128 --tokens_per_batch 500000",
    "--tokenizer bert-base-uncased --tokenizer_name_or_path gpt2-large",
    "--pad_token '<pad>' --eos_token '<|endoftext|>'",
    "--pad_token_id 50256 --token_budget 1000000",
    "--max_token 1000000",
    "--monitor_key val_loss --dataset_key wikitext --cache_key run1",
    "--image_token '<image>'",
    "--placeholder_token '<cat-toy>' --initializer_token toy",
    "--instance_token sks --class_token person",
    "--loss_per_token true",
    "--use_auth_token True",
    "--no-token data/train",
    "--token_file tokens/train.bin",
    "--key input_ids --sort_key length --metric_key eval_loss",
    "model.cls_token=true data.text_key=caption",
    "model.num_key_value_heads=8 model.pool=token",
    "--author somebody",
    "--data s3://bucket/me@2024/train",
    "--model https://localhost:8080/org/model@main",
]
PLAIN_LINES = [
    "next_token = torch.argmax(logits, dim=-1)",
    "token = tokens[i]",
    "token = tokenizer.decode(ids)",
    "tokenizer.pad_token = tokenizer.eos_token",
    'tokenizer.add_special_tokens({"pad_token": "[PAD]"})',
    "self.cls_token = nn.Parameter(torch.zeros(1, 1, dim))",
    "loss_per_token = loss / n_tokens",
    "signature = inspect.signature(model.forward)",
    'load(name, token=os.environ["HF_TOKEN"])',
    "load(name, token=args.hf_token, revision=rev)",
    "wandb.login(key=args.key)",
    'wandb.login(anonymous="allow")',
    'load(batch["token"], key="input_ids")',
    'load({"token": ids, "label": y})',
    'load(token == "<eos>")',
    "load(lambda token: vocab[token])",
    'load(f"bad token: {token}")',
]
PLAIN_ERRORS = [
    "Token indices sequence length is longer than the maximum (2048 > 1024)",
    "Asking to pad but the tokenizer does not have a padding token. Please select a token",
    "Token is required (`token=True`), but no token found. Run `huggingface-cli login` first.",
    "api_key not configured (no-tty). call wandb.login(key=[your_api_key])",
    'FATAL: password authentication failed for user "me"',
    "Access denied for user 'me'@'localhost' (using password: YES)",
    "Unknown token: hello",
    "Unexpected token: '}' at line 3",
    "Invalid token: expired",
    "Failed to refresh token: Connection refused",
    "Could not read secret: permission denied",
    "Authorization: failed for this repo",
    "Bearer authentication is not supported",
    "Basic indexing is not supported",
    "time per token: 0.031 s, num_tokens=1048576, tokens: 123456",
    "Missing key(s) in state_dict: 'cls_token', 'pos_embed'",
    "size mismatch for cls_token: copying a param with shape torch.Size([1, 1, 768])",
    "size mismatch for reg_token: copying a param with shape torch.Size([1, 4, 768])",
    "size mismatch for dist_token: copying a param with shape torch.Size([1, 1, 768])",
    "Missing key token\n    full_key: data.token\n    object_type=dict",
    "unexpected keyword argument 'use_auth_token'",
    "cannot import name 'hf_hub_download' from 'huggingface_hub'",
    "no file runs/sk-learn-baseline-with-long-name-2024/model.pt",
    "wrong signature: forward(self, x, mask)",
    "no commit " + HEX,
]

RANKS = """\
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
open(f"up{rank}", "w").close()
"""
SLEEPER = 'import os, time\nopen("up" + os.environ["RANK"], "w").close()\ntime.sleep(100)\n'
TWO = ["--devices", "2", "--master-addr", "127.0.0.1"]
RECIPIENT = ["--notify", "sh -c 'cat >> told; echo $SAFELAUNCH_EVENT $SAFELAUNCH_SUMMARY >> told'"]


def check(name, is_ok, detail=""):
    RESULTS.append(is_ok)
    shown = f"  -> {detail!r}" if detail and (not is_ok or "-v" in sys.argv) else ""
    print(f"{'ok    ' if is_ok else 'NOT OK'} {name}{shown}", flush=True)


def fresh(source="raise RuntimeError('boom')\n"):
    """Move to an empty folder that has its own cache, settings and train.py."""
    folder = Path(tempfile.mkdtemp(dir=os.environ["TMPDIR"]))
    os.chdir(folder)
    os.environ.update(XDG_CACHE_HOME=f"{folder}/cache", XDG_CONFIG_HOME=f"{folder}/config")
    Path("train.py").write_text(source)


def run(*words, env=None, before=()):
    command = [*before, "safelaunch", *words]
    with tempfile.TemporaryFile("w+") as out:
        options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out}
        with subprocess.Popen(command, env={**os.environ, **(env or {})}, **options) as job:
            try:
                job.wait(90)
            except subprocess.TimeoutExpired:
                job.kill()
        out.seek(0)
        return job.returncode, out.read()


def read(path):
    return Path(path).read_text() if Path(path).is_file() else ""


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return bool(condition())


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def started(*words):
    """Yield a job whose two ranks are up, and its processes, and end what is left of them."""
    with open("screen", "w") as out:
        command = ["safelaunch", *TWO, *words]
        job = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    wait_for(lambda: Path("up0").exists() and Path("up1").exists(), 60)
    family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
    try:
        yield job, family
    finally:
        for process in living(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()


def crash(source, *words, options=(), env=None):
    """Return what safelaunch itself wrote about a script that fails, by place."""
    fresh(source)
    _, screen = run(*TWO, "--run-dir", "run", *RECIPIENT, *options, "train.py", *words, env=env)
    return {
        "screen": screen.partition("safelaunch: failed")[2],
        "report.txt": read("run/report.txt"),
        "report.json": read("run/report.json"),
        "notify": read("told"),
    }


def check_hidden(name, places, secret=SECRET):
    """The end of a secret is enough to count, and so is its hexadecimal form."""
    forms = [secret[-8:], secret.encode().hex()]
    leaks = {
        place: line.strip()[-160:]
        for place, text in places.items()
        for line in reversed(text.splitlines())
        if any(form in line for form in forms)
    }
    empty = [place for place, text in places.items() if not text]
    detail = f"{', '.join(leaks)}: {next(iter(leaks.values()))}" if leaks else empty
    check(f"hidden: {name}", not leaks and not empty, detail)


def check_shown(name, text):
    lines = [line.strip() for line in text.splitlines() if "(hidden)" in line]
    check(f"shown: {name}", bool(text) and not lines, lines[0] if lines else "")


def raising(text):
    """A script whose error does not also appear in its source."""
    return f"raise RuntimeError(bytes.fromhex('{text.encode().hex(' ')}').decode())\n"


def secrets():
    for case in SECRET_ARGUMENTS:
        words = shlex.split(case.replace("@@", SECRET))
        places = crash("1 / 0\n", *words)
        places["dry-run"] = run("--dry-run", *TWO, "train.py", *words)[1]
        check_hidden(f"argument {case}", places)
    for case in SECRET_LINES:
        secret = HEX if "wandb" in case.lower() else SECRET
        check_hidden(f"line {case}", crash(f"import os\n{case.replace('@@', secret)}\n"), secret)
    for case in SECRET_ERRORS:
        secret = HEX if "wandb" in case else SECRET
        places = crash(raising(case.replace("@@", secret)))
        places["status"] = run("status", "--all")[1]
        check_hidden(f"error {case[:90]!r}", places, secret)
    check_hidden("a bare Hugging Face key", crash(raising(f"401 for {HF}"), HF), HF)
    for name in SECRET_VARIABLES:
        source = f"import os\nraise RuntimeError('refused ' + os.environ['{name}'])\n"
        check_hidden(f"variable {name} in an error", crash(source, env={name: SECRET}))
        options = ["--env", f"{name}={SECRET}"]
        places = crash("1 / 0\n", options=options)
        places["dry-run"] = run("--dry-run", *options, "train.py")[1]
        check_hidden(f"--env {name}", places)


def indirect():
    echo = "import os\nraise RuntimeError('refused %r' % os.environ['DB_PASSWORD'])\n"
    options = ["--env", f"DB_PASSWORD={SECRET}"]
    check_hidden("--env value in an error", crash(echo, options=options))
    for value in (f"{SECRET}\n", f"a\\b{SECRET}"):
        check_hidden(f"repr of variable {value!r}", crash(echo, env={"DB_PASSWORD": value}))
    loaded = "import os\nos.environ['DB_PASSWORD'] = '" + SECRET + "'\n"
    check_hidden("variable that the script sets, as load_dotenv does", crash(loaded + echo))
    last = "import sys\nraise RuntimeError('refused ' + sys.argv[-1].split('=')[-1])\n"
    check_hidden("option's value in an error", crash(last, "--api-key", SECRET))
    check_hidden("override's value in an error", crash(last, f"+db.password={SECRET}"))
    child = f"import subprocess\nwords = ['false', '--hf_token', '{SECRET}']\n"
    child += "subprocess.run(words, check=True)\n"
    check_hidden("a real CalledProcessError", crash(child))
    check_hidden("sys.exit text", crash(f"import sys\nsys.exit('bad password={SECRET}')\n"))
    hook = f"http://127.0.0.1:1/services/{SECRET}"
    for words in (
        ["--env", "WANDB_API_KEY", SECRET, "train.py"],
        ["--env", f"WANDB_API_KEY {SECRET}", "train.py"],
        ["--env", f"WANDB_API_KEY:{SECRET}", "train.py"],
        ["--env", "A=1", f"WANDB_API_KEY={SECRET}", "train.py"],
        [f"WANDB_API_KEY={SECRET}", "train.py"],
        [f"--hf_token={SECRET}", "train.py"],
        ["--hf_token", SECRET, "train.py"],
        ["missing.py", "--hf_token", SECRET],
        ["train.py", "--hf_token", SECRET, "--on-stall", "warn"],
        ["--run-dir", "run", "train.py", "--notify", hook],
        ["--notify", hook.replace("http://", ""), "train.py"],
        [f"--notfy={hook}", "train.py"],
        ["--dry-run", "--notify", hook, "train.py"],
        ["--dry-run", "--notify", f"curl -d @- {hook}", "train.py"],
        ["--notify", f"sh -c 'exit 3' {hook}", "train.py"],
        ["--notify", f"sh -c 'true {hook}", "train.py"],
        ["--dry-run", "--srun-args", f"--export=ALL,HF_TOKEN={SECRET}", "train.py"],
        ["--run-dir", "run", "-c", f"import os; password = '{SECRET}'; os._exit(3)"],
    ):
        fresh("import os\nos._exit(3)\n")
        screen = run(*words)[1]
        name = shlex.join(words).replace(SECRET, "@@")
        check_hidden(name, {"screen or report": screen + read("run/report.txt")})
    for settings in (
        f'notify = "{hook}"\n[env]\nWANDB_API_KEY = "{SECRET}"\n',
        f"[env]\nWANDB_API_KEY = {SECRET}\n",
        f'WANDB_API_KEY = "{SECRET}"\n',
        f'[env]\nWANDB_API_KEY = ["{SECRET}"]\n',
        f'notify = {{url = "{hook}"}}\n',
    ):
        fresh()
        Path("safelaunch.toml").write_text(settings)
        check_hidden(f"settings {settings!r}", {"dry-run": run("--dry-run", "train.py")[1]})


def doctor():
    """doctor tries the host's addresses, so it gets a network that has only loopback."""
    fresh()
    up = (
        "import fcntl, os, socket, struct, sys\n"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))\n"
        "os.execvp(sys.argv[1], sys.argv[1:])\n"
    )
    before = ["unshare", "-rn", sys.executable, "-c", up]
    env = {"HF_TOKEN": SECRET, "NCCL_AUTH_TOKEN": SECRET, "TORCH_HUB_TOKEN": SECRET}
    options = ["--env", f"WANDB_API_KEY={SECRET}", "--notify", f"http://127.0.0.1:1/{SECRET}"]
    for form in ([], ["--json"]):
        code, text = run("doctor", *form, *TWO, *options, env=env, before=before)
        check(f"doctor {form} runs", code == 0, text[-300:])
        check_hidden(f"doctor {form}", {"screen": text})


def plain():
    for case in PLAIN_ARGUMENTS:
        fresh()
        text = run("--dry-run", "train.py", *shlex.split(case))[1]
        check_shown(f"argument {case}", text.partition("command:")[2].split("\n")[0])
    for case in PLAIN_LINES:
        check_shown(f"line {case}", crash(f"{case}\n")["report.txt"])
    for case in PLAIN_ERRORS:
        check_shown(f"error {case!r}", crash(raising(case))["report.txt"])
    for name, value, error in (
        ("TOKENIZERS_PARALLELISM", "false", "the flag is false"),
        ("MAX_TOKENS", "1048576", "shape [1048576] is invalid"),
        ("TOKENIZER_PATH", "models/llama", "no such folder: models/llama"),
        ("HF_TOKEN_PATH", "keys/hub", "no such file: keys/hub"),
        ("PASSWORD_STORE_DIR", "keys/store", "no such file: keys/store"),
    ):
        check_shown(f"{name}={value}", crash(raising(error), env={name: value})["report.txt"])
    for words, error in (
        (["--metric_key", "eval_loss"], "no metric 'eval_loss'; there is 'eval_loss_mean'"),
        (["data.text_key=caption"], "no column 'caption'; there is 'captions'"),
        (["--eos_token", "<|endoftext|>"], "<|endoftext|> is not in the vocabulary"),
        (["--class_token", "person"], "no such folder: data/person/images"),
        (["--max_token", "100000"], "shape [100000] is invalid for size 1000000"),
    ):
        check_shown(f"{error!r} after {words}", crash(raising(error), *words)["screen"])


def folders():
    # Root ignores a folder's mode unless it gives that up.
    before = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    for name, options, locked in (
        ("read-only --run-dir", ["--run-dir", "run"], ["run"]),
        ("read-only --run-dir, --log-ranks", ["--run-dir", "run", "--log-ranks"], ["run"]),
        ("--run-dir below a file", ["--run-dir", "train.py/run"], []),
        ("read-only current folder", [], ["."]),
        ("read-only current folder, --show-ranks", ["--show-ranks", "0"], ["."]),
        ("read-only current folder and cache", [], ["cache", "."]),
    ):
        fresh()
        for folder in ("run", "cache"):
            os.mkdir(folder)
        for folder in locked:
            os.chmod(folder, 0o555)
        code, screen = run(*TWO, *options, "train.py", before=before)
        for folder in locked:
            os.chmod(folder, 0o755)
        paths = [word for word in screen.split() if word.endswith("report.txt")]
        is_kept = code == 1 and any("boom" in read(path) for path in paths)
        check(name, is_kept or (code == 125 and "run" in screen), f"{code}: {screen}")
    fresh("import os\nprint('result of rank', os.environ['RANK'])\n")
    os.mkdir("run", 0o555)
    screen = run(*TWO, "--run-dir", "run", "--show-ranks", "0", "train.py", before=before)[1]
    check("a rank with no log file keeps its output", "result of rank 1" in screen, screen)
    fresh("import shutil\nshutil.rmtree('run', ignore_errors=True)\nraise RuntimeError('boom')\n")
    code, screen = run(*TWO, "--run-dir", "run", "train.py")
    check("the script clears --run-dir", "boom" in read("run/report.txt"), screen)


def kills():
    for victims in (["safelaunch"], ["supervisor"], ["safelaunch", "supervisor"]):
        fresh("import subprocess\nsubprocess.Popen(['sleep', '100'])\n" + SLEEPER)
        with started("--run-dir", "run", *RECIPIENT, "train.py", "--token", SECRET) as found:
            job, family = found
            time.sleep(1)
            named = {"safelaunch": family[0]}
            named.update({p.name(): p for p in family[1:] if p.name() == "supervisor"})
            for victim in victims:
                named[victim].kill()
            name = f"kill -9 of {' and '.join(victims)}"
            is_clean = wait_for(lambda family=family: not living(family), 15)
            check(f"{name} leaves no process", is_clean, [p.cmdline() for p in living(family)])
            if len(victims) == 1:
                check(f"{name} is told", wait_for(lambda: read("told"), 5), read("told"))
                check(f"{name} has a report", bool(read("run/report.json")), read("screen"))
                check_hidden(name, {"all": read("screen") + read("told") + read("run/report.json")})
            check(f"{name} exits as a failure", job.wait() != 0, str(job.returncode))
            text = run("status", "--all")[1]
            check(f"{name} leaves no job in status", f"pid {job.pid} " not in text)


def limits():
    for limit, ranks in (("-n 12", 2), ("-n 24", 2), ("-n 32", 8), ("-Sn 32", 8), ("-n 64", 16)):
        fresh("import os\nos.write(1, b'<done>\\n')\n")
        before = ["sh", "-c", f'ulimit {limit}; exec "$@"', "sh"]
        words = ["--devices", str(ranks), "--master-addr", "127.0.0.1", "--log-ranks", "train.py"]
        code, screen = run(*words, before=before)
        has_worked = code == 0 and screen.count("<done>") == ranks
        is_clear = code == 125 and "ulimit" in screen and "Traceback" not in screen
        check(f"ulimit {limit}, {ranks} ranks", has_worked or is_clear, f"{code}: {screen}")


def children():
    """A rank waits for a child process that has a secret among its words."""
    for words in (["--token", SECRET], ["login", HEX], [f"postgresql://me:{SECRET}@localhost/db"]):
        wait = "subprocess.run(['sh', 'tool.sh', *json.load(open('words'))])"
        fresh(RANKS + f"import json, subprocess\ndist.barrier() if rank else {wait}\n")
        Path("tool.sh").write_text("sleep 100\n")
        Path("words").write_text(json.dumps(words))
        options = ["--stall-timeout", "4", "--run-dir", "run", *RECIPIENT]
        with started(*options, "train.py") as (job, _):
            job.wait(60)
        places = {name: read(name) for name in ("screen", "told", "run/report.json")}
        check_hidden(f"a child's words {words}", places, HEX if HEX in words else SECRET)


def webhooks():
    answers, calls = [], []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status, headers = answers.pop(0) if len(answers) > 1 else answers[0]
            calls.append((self.command, status, body, self.headers.get("Authorization")))
            self.send_response(status)
            for key, value in {**headers, "Content-Length": "0"}.items():
                self.send_header(key, value)
            self.end_headers()

        def do_GET(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    server, other = (http.server.HTTPServer(("127.0.0.1", 0), Hook) for _ in range(2))
    for each in (server, other):
        threading.Thread(target=each.serve_forever, daemon=True).start()
    url = f"http://me:{SECRET}@127.0.0.1:{server.server_port}/services/{SECRET}"
    moved, fine = {"Location": f"/moved/{SECRET}"}, (200, {})
    away = {"Location": f"http://localhost:{other.server_port}/{SECRET}"}
    for name, script, should_arrive in (
        ("200", [fine], True),
        ("429 once", [(429, {"Retry-After": "1"}), fine], True),
        ("429 twice with no Retry-After", [(429, {}), (429, {}), fine], True),
        ("429 with a date", [(429, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), fine], True),
        ("429 for ever", [(429, {"Retry-After": "1"})], False),
        ("429 for 30 s", [(429, {"Retry-After": "30"})], False),
        *((str(status), [(status, moved), fine], True) for status in (301, 302, 307, 308)),
        ("a redirect to another host name", [(307, away), fine], False),
        ("a loop of redirects", [(307, moved)], False),
        ("500", [(500, {})], False),
    ):
        answers[:], calls[:] = script, []
        fresh(raising(f"boom password={SECRET}"))
        start = time.monotonic()
        code, screen = run(*TWO, "--notify", url, "train.py")
        own = screen.partition("safelaunch: failed")[2]
        bodies = [body for verb, status, body, _ in calls if (verb, status) == ("POST", 200)]
        is_said = "notif" in own
        is_ok = len(bodies) == should_arrive and is_said != should_arrive and code == 1
        is_ok = is_ok and SECRET not in own + "".join(call[2] for call in calls)
        detail = f"{len(calls)} calls, {time.monotonic() - start:.0f} s: {own.splitlines()[-1:]}"
        check(f"webhook answers {name}", is_ok, detail)


def status():
    work = "while True:\n    dist.all_reduce(torch.ones(1))\n    time.sleep(0.2)\n"
    stall = f"dist.barrier() if rank else (lambda password: time.sleep(300))(password='{SECRET}')\n"
    for name, source, expected in (("working", work, 0), ("stalled", stall, 1)):
        fresh(RANKS + source)
        options = ["--run-dir", "run", *RECIPIENT, "--env", f"HF_TOKEN={SECRET}"]
        with started(*options, "train.py", "--api-key", SECRET) as (job, _):
            pid = str(job.pid)
            code, text = run("status", "--check", pid)
            check(f"--check of a {name} job at its start", code == 0, text)
            time.sleep(40)
            code, text = run("status", "--check", pid)
            check(f"--check of a {name} job after 40 s", code == expected, f"{code}: {text}")
            places = {"status": run("status", pid)[1], "json": run("status", "--json", pid)[1]}
            check_hidden(f"status of a {name} job", places)
            job.send_signal(signal.SIGTERM)
            job.wait(45)
            places = {"all": read("screen") + read("told") + read("run/report.txt")}
            check_hidden(f"SIGTERM to a {name} job", places)
            outcome = json.loads(read("run/report.json") or "{}").get("outcome")
            check(f"SIGTERM to a {name} job has a report", bool(outcome), read("screen"))
            code, text = run("status", "--check", pid)
            check(f"--check of a {name} job that was stopped", code != 1, f"{code}: {text}")


def main():
    parts = [secrets, indirect, doctor, plain, folders, kills, limits, children, webhooks, status]
    asked = [word for word in sys.argv[1:] if word != "-v"]
    root = tempfile.mkdtemp()
    os.environ.pop("PYTHONUNBUFFERED", None)
    os.environ.update(TMPDIR=root, GLOO_SOCKET_IFNAME="lo", no_proxy="*")
    try:
        for part in parts:
            if not asked or part.__name__ in asked:
                part()
    finally:
        os.chdir("/")
        shutil.rmtree(root)
    return 0 if all(RESULTS) else 1


if __name__ == "__main__":
    sys.exit(main())
