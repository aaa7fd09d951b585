"""The Dockerfile and the Kubernetes manifest agree with each other, and with the server's flags."""

import json
import re

import yaml

import tailrace
from requirements import requirements
from support.manual import ROOT
from tailrace import cli
from tailrace._http import http_server

DOCKERFILE = (ROOT / "Dockerfile").read_text()
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())}
POD = OBJECTS["Deployment"]["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


def instruction(name):
    return re.findall(rf"^{name} (.*)", DOCKERFILE, re.MULTILINE)[-1]


def test_the_server_takes_the_pod_s_arguments_and_has_time_to_drain(tmp_path):
    [(name, text)] = OBJECTS["ConfigMap"]["data"].items()
    (tmp_path / name).write_text(text)
    [mount] = (each["mountPath"] for each in CONTAINER["volumeMounts"] if each["name"] == "config")
    words = [word.replace(mount, str(tmp_path)) for word in CONTAINER["args"]]
    arguments = cli._parser(json.loads(instruction("ENTRYPOINT"))[-1]).parse_args(cli._as_parsed(words))
    assert arguments.server_port == CONTAINER["ports"][0]["containerPort"] == int(instruction("EXPOSE"))
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pause + arguments.drain_seconds + 2 * http_server._LAST_WORDS_SECONDS < POD["terminationGracePeriodSeconds"]


def test_the_pod_runs_this_version_as_the_image_s_user():
    context = POD["securityContext"]
    assert instruction("USER") == f"{context['runAsUser']}:{context['runAsGroup']}" != "0:0"
    assert CONTAINER["image"].endswith(f":{tailrace.__version__}")


def test_the_image_s_extras_exist_and_need_no_pytorch(monkeypatch):
    """pip only warns of an extra that does not exist."""
    monkeypatch.chdir(ROOT)
    extras = instruction("ARG").removeprefix("EXTRAS=").split(",")
    assert not [line for group in ("run", *extras) for line in requirements(group) if line.startswith("torch")]
