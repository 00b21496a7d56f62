"""Settings from flags, variables and files, as people really save them."""

import math

import pytest

from safelaunch.base.errors import Refusal
from safelaunch.config.options import OPTIONS, Devices
from safelaunch.config.settings import Given, Settings, load

CLEAN = 'stall-timeout = "10m"\ndevices = 2\ndebug = true\n[env]\nNCCL_P2P_DISABLE = "1"\n'
WANTED = Settings(stall_timeout=600, devices=Devices(2), debug=True, env={"NCCL_P2P_DISABLE": "1"})


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, name="safelaunch.toml", flags=(), **environ):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(flags, environ)._replace(given={})

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        ("# caf\xe9\n" + CLEAN).encode("latin-1"),
        CLEAN.replace("stall-timeout", "Stall_Timeout").replace("[env]", "[ENV]"),
        *(
            CLEAN.replace('"10m"', text)
            for text in (
                '"10 min"',
                '"10\xa0min"',
                '"00:10:00"',
                "600",
                '"600"',
                '" 10M "',
                "00:10:00",
            )
        ),
        CLEAN.replace("= 2", '= "2"').replace("true", '"Yes"').replace('"1"', "1"),
        "[tool.safelaunch]\n" + CLEAN.replace("[env]", "[tool.safelaunch.env]"),
    ],
)
def test_the_same_file_saved_in_other_ways(read, content):
    assert read(content) == WANTED


def test_the_order_is_flag_variable_own_file_pyproject(read):
    read(
        "[tool.safelaunch]\ngrace = 1\nrestarts = 1\nnode-rank = 1\nmaster-port = 1\n"
        "env = {A = 1, B = 1}",
        "pyproject.toml",
    )
    flags = [Given("master-port", "4", "--master-port")]
    found = read(
        "restarts = 2\nnode-rank = 2\nenv.B = 2",
        flags=flags,
        SAFELAUNCH_NODE_RANK="3",
        SAFELAUNCH_MASTER_PORT="3",
    )
    assert (found.grace, found.restarts, found.node_rank, found.master_port) == (1, 2, 3, 4)
    assert found.env == {"A": "1", "B": "2"}


SAMPLES = {"via": "local", "on-stall": "warn", "preflight": "off", "env": "A=b"}


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_comes_from_a_variable_and_from_a_file(read, name):
    text = SAMPLES.get(name, "1")
    from_variable = read("", **{"SAFELAUNCH_" + name.upper().replace("-", "_"): text})
    assert from_variable == read(f'{name} = "{text}"') != Settings()


def test_the_defaults_shown_are_the_real_ones(read):
    shown = "\n".join(
        f'{name} = "{option.default}"' for name, option in OPTIONS.items() if option.default
    )
    assert read(shown) == Settings() and Settings().progress_timeout == math.inf


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (
            "stal-timeout = 5",
            "safelaunch.toml: stal-timeout is not a setting; did you mean stall-timeout",
        ),
        ('grace = "10:00"', "safelaunch.toml: grace: '10:00' is not valid"),
        ("grace = 5m", "not valid TOML"),
        ("grace = 1\nGRACE = 2", "repeats grace"),
        ("[env]\nA = [1]", "env.A takes a single value"),
        ("#" * 1_000_001, "over 1 MB"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals_name_the_file_and_the_key(read, content, says):
    with pytest.raises(Refusal, match=says):
        read(content)


def test_a_broken_pyproject_matters_only_with_a_table_of_ours(read):
    assert read('[project\ndependencies = ["safelaunch"]', "pyproject.toml") == Settings()
    with pytest.raises(Refusal, match=r"pyproject\.toml is not valid"):
        read("[project\n[tool.safelaunch]\ngrace = 1", "pyproject.toml")
