"""Where settings come from, how bad ones are reported, and the default token."""

import json
import stat

import pytest

import tensorex as tx
from tensorex.net.tokens import default_token_file
from tensorex_server.settings import load_settings
from tests.harness import workers

pytestmark = pytest.mark.anyio

BAD_VALUES = [
    ("name", "train;er"),
    ("listen", "7001"),
    ("listen", "127.0.0.1:65536"),
    ("advertise", "no port"),
    ("data_port", "-1"),
    ("peers", "rollout"),
    ("peers", "rollout=127.0.0.1:0"),
    ("peers", "rollout=127.0.0.1:1,rollout=127.0.0.1:2"),
    ("transports", "shm,pigeon"),
    ("tcp_connections", "0"),
    ("tcp_connections", "65"),
    ("tcp_connections", "many"),
    ("memory", "lots"),
    ("memory", "0"),
    ("token", "two words"),
    ("insecure", "maybe"),
    ("connect_timeout", "nan"),
    ("linger", "-1"),
]


@pytest.fixture
def config(tmp_path):
    return tmp_path / "worker.toml"


@pytest.fixture
def own_token(tmp_path, monkeypatch):
    """Where this user's token will be: it does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return default_token_file()


def complaint(**arguments):
    with pytest.raises(tx.InvalidArgumentError) as caught:
        tx.Worker(**arguments)
    return str(caught.value)


def test_the_defaults_are_closed():
    settings = load_settings({})
    assert (settings.listen.host, settings.insecure) == ("127.0.0.1", False)


def test_arguments_win_over_variables_and_those_over_the_file(config, monkeypatch):
    config.write_text("memory = 1\nlinger = 1\nconnect_timeout = 1\n")
    monkeypatch.setenv("TENSOREX_LINGER", "2")
    monkeypatch.setenv("TENSOREX_CONNECT_TIMEOUT", "2")
    settings = load_settings({"config": config, "connect_timeout": 3, "linger": None})
    assert (settings.memory, settings.linger, settings.connect_timeout) == (1, 2, 3)


def test_an_empty_variable_is_not_a_setting(config, monkeypatch):
    config.write_text("linger = 1\n")
    monkeypatch.setenv("TENSOREX_LINGER", "")
    assert load_settings({"config": config}).linger == 1


def test_each_source_can_say_the_same(config, monkeypatch):
    peers = {"rollout:1": "127.0.0.1:7002", "critic": "[::1]:7003"}
    expected = load_settings(
        {"name": "trainer", "memory": 64 * 2**20, "transports": ["shm", "tcp"], "peers": peers}
    )
    config.write_text(
        'name = "trainer"\nmemory = "64MiB"\ntransports = ["shm", "tcp"]\n'
        '[peers]\n"rollout:1" = "127.0.0.1:7002"\ncritic = "[::1]:7003"\n'
    )
    with monkeypatch.context() as patch:
        patch.setenv("TENSOREX_CONFIG", str(config))
        assert load_settings({}) == expected
    monkeypatch.setenv("TENSOREX_NAME", "trainer")
    monkeypatch.setenv("TENSOREX_MEMORY", "64 MiB")
    monkeypatch.setenv("TENSOREX_TRANSPORTS", "shm, tcp")
    monkeypatch.setenv("TENSOREX_PEERS", "rollout:1=127.0.0.1:7002, critic=[::1]:7003")
    assert load_settings({}) == expected


@pytest.mark.parametrize(("name", "value"), BAD_VALUES)
def test_a_bad_value_is_reported_with_its_setting_and_source(name, value, config, monkeypatch):
    assert f"`{name}`" in complaint(**{name: value})
    config.write_text(f"{name} = {json.dumps(value)}\n")
    assert f"`{name}` in {str(config)!r}" in complaint(config=config)
    monkeypatch.setenv(f"TENSOREX_{name.upper()}", value)
    assert f"TENSOREX_{name.upper()}" in complaint()


@pytest.mark.parametrize("value", [True, 2.5, -1, [8]])
def test_a_client_too_needs_a_whole_number_of_tcp_connections(value):
    with pytest.raises(tx.InvalidArgumentError, match="a whole number from 1 to 64, not"):
        tx.connect("127.0.0.1:1", tcp_connections=value)


def test_a_misspelt_setting_gets_a_suggestion(config):
    config.write_text("memroy = 1\n")
    message = complaint(config=config)
    assert f"`memroy` in {str(config)!r}" in message
    assert "did you mean `memory`" in message


def test_a_token_is_never_shown():
    assert "secret" not in complaint(token="my secret")
    assert "secret" not in repr(load_settings({"token": "secret"}))


def test_a_token_file_is_found_beside_the_settings_file(config):
    config.write_text('token_file = "token"\n')
    config.with_name("token").write_text("shared\r\n")
    assert load_settings({"config": config}).find_token() == "shared"


def test_a_token_file_argument_wins_over_a_token_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSOREX_TOKEN", "from-the-variable")
    (tmp_path / "token").write_text("from-the-file")
    assert load_settings({"token_file": tmp_path / "token"}).find_token() == "from-the-file"


async def test_a_named_token_file_is_not_made(tmp_path):
    with pytest.raises(tx.FailedPreconditionError, match="absent"):
        await tx.Worker("trainer", token_file=tmp_path / "absent")
    assert not (tmp_path / "absent").exists()


async def test_the_default_token_is_made_on_first_use_for_its_owner_alone(own_token):
    assert not own_token.exists()
    async with workers("trainer") as [worker]:
        assert stat.S_IMODE(own_token.stat().st_mode) == 0o600
        async with tx.connect(worker.address, token=own_token.read_text().strip()) as client:
            assert client.name == "trainer"
    assert list(own_token.parent.iterdir()) == [own_token]


@pytest.mark.parametrize("mode", [0o640, 0o604], ids=oct)
async def test_a_default_token_that_others_can_read_is_refused(own_token, mode):
    load_settings({}).find_token()
    own_token.chmod(mode)
    with pytest.raises(tx.FailedPreconditionError, match="chmod 600") as caught:
        await tx.Worker("trainer")
    assert str(own_token) in str(caught.value)


async def test_insecure_makes_no_token(own_token):
    async with workers("trainer", insecure=True):
        assert not own_token.exists()


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("4GiB", 4 << 30), ("4 gb", 4 * 10**9), ("512M", 512 << 20), ("1.5k", 1536)],
)
def test_sizes_as_people_write_them(text, nbytes):
    assert load_settings({"memory": text}).memory == nbytes
