"""`doctor --report`: what it gathers, and what it must leave out."""

import json
import os
import socket
import sys

import pytest

from omni_pipeline.commands.doctor import software
from omni_pipeline.commands.doctor.redaction import redact

pytest_plugins = ["fake_tools"]


@pytest.fixture(autouse=True)
def no_child_python(monkeypatch):
    monkeypatch.setattr(software, "_python", lambda *_: '{"version": "0.3.38", "kinds": [], "patched": false}')


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_the_report_has_what_helps_and_no_secret(cli, fake_smi, tiny, tmp_path, monkeypatch):
    home = tmp_path / "home/zhangsan"
    tools = fake_smi(info="info-910b4-container-24.1.rc3.txt", board="board-910b4-25.2.2.txt")
    write(tools / "board", (tools / "board").read_text() + "\n\tSerial Number                  : 1023A9876543\n")
    write(home / "cann/lib64/libascendcl.so", "")
    write(home / "cann/version.cfg", "toolkit_running_version=[8.5.1.1.200:8.5.1]\n")
    write(home / "ascend/log/debug/plog/plog-7.log", "[ERROR] RUNTIME(7,python): errcode 507015 on node-of-acme\n")
    log = "Looking in indexes: https://li:hunter2@pypi.acme.example/t0ps3cret/simple\nretrying with s3rver-t0ken\n"
    write(tmp_path / "venv/logs/packages.log", log)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    monkeypatch.setattr(socket, "gethostname", lambda: "node-of-acme")
    variables = {
        "HOME": home,
        "ASCEND_TOOLKIT_HOME": home / "cann",
        "ASCEND_RT_VISIBLE_DEVICES": "1",
        "OMNI_SERVER_TOKEN": "s3rver-t0ken",
        "NVIDIA_API_KEY": "pin42",
        "DATABASE": "an-unrelated-value",
        "CMAKE_ARGS": "-DGGML_CCACHE=OFF -DCACHE_PASSWORD=in-a-flag",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))

    path = tmp_path / "report.json"
    code, out, _ = cli("doctor", "-m", tiny, "--report", path, "--set", "system_prompt=a private prompt")
    assert (code, str(path) in out) == (1, True)  # the errors found are the reason for a report
    text = path.read_text()
    secrets = "hunter2 t0ps3cret acme s3rver-t0ken pin42 an-unrelated-value in-a-flag private zhangsan 1023A9876543"
    assert [secret for secret in secrets.split() if secret in text] == []

    report = json.loads(text)
    assert (report["version"], len(report["devices"]), report["settings"]["device"]) == (1, 4, "auto")
    assert {"level": "ok", "check": "CANN", "detail": "8.5.1, in ~/cann", "mend": None} in report["findings"]
    assert report["variables"]["ASCEND_RT_VISIBLE_DEVICES"] == "1"
    assert "-DGGML_CCACHE=OFF" in report["variables"]["CMAKE_ARGS"]
    assert {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() <= report["variables"].keys()
    assert any("910B4" in line for line in report["commands"]["npu-smi info"])
    assert "does not support" in report["commands"]["npu-smi info -t health -i 7"][0]
    assert "507015" in report["files"]["~/ascend/log/debug/plog/plog-7.log"][0]
    assert any(each.startswith("tokenizers==") for each in report["packages"])


def test_only_an_earlier_report_is_replaced(cli, refused, tmp_path):
    path = tmp_path / "report.json"
    for _ in range(2):
        code, out, _ = cli("doctor", "--device", "cpu", "--json", "--report", path)
        assert (code, json.loads(out)["version"]) == (0, 1)
    path.write_text("notes")
    assert "not an earlier report" in refused("doctor", "--report", path)
    assert path.read_text() == "notes"
    assert "not an earlier report" in refused("doctor", "--report", tmp_path)
    assert "folder is missing" in refused("doctor", "--report", tmp_path / "absent/report.json")


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("HTTPSConnectionPool(host='pypi.acme.example', port=443): timed out", "acme"),
        ("Max retries exceeded with url: /t0ken/simple/torch/ (Caused by", "t0ken"),
        ("after connection broken by 'NewConnectionError(...)': /t0ken/simple/torch/", "t0ken"),
        ("socks5://li:p@ss@10.1.2.3:1080", "ss@10"),
        ("Authorization: Bearer abc.def", "abc"),
        ("token hf_abcdefghijklmnopqrstuvwxyz was refused", "hf_abc"),
        ("serve --token=letmein", "letmein"),
    ],
)
def test_a_secret_in_a_log_is_hidden(text, secret):
    assert secret not in redact(text)


@pytest.mark.parametrize(
    "text", ["tokenizers==1.0", "max_tokens=20", "file:///opt/wheels", "token2wav=0.3", "driver 25.2.2"]
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text
