"""Check the files in docker/ with Compose's own parser and Kubernetes' schema."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import database_servers
import install

DOCKER = install.HERE.parent.parent / "docker"
PROVISIONING = DOCKER.parent / "grafana" / "provisioning"
COMPOSE = ["docker-compose=5.5.1"]
VALIDATOR = ["kubernetes-validate==1.37.0"]


def is_pinned(image: str) -> bool:
    return re.search(r":v?\d+\.\d+", image) is not None


def faults_of(service: dict[str, Any], services: dict[str, Any]) -> Iterator[str]:
    """What Compose accepts, and would fail on or expose only when the stack starts."""
    if "build" in service:
        dockerfile = Path(service["build"]["context"], service["build"]["dockerfile"])
        images = re.findall(r"(?m)^FROM (\S+)", dockerfile.read_text())
    else:
        images = [service["image"]]
    yield from (f"{image} has no version" for image in images if not is_pinned(image))
    for port in service.get("ports", []):
        if port.get("host_ip") != "127.0.0.1":
            yield f"port {port['published']} is open beyond loopback"
    for volume in service.get("volumes", []):
        if volume["type"] == "bind" and not Path(volume["source"]).exists():
            yield f"{volume['source']} does not exist"
    for other, wait in service.get("depends_on", {}).items():
        if wait["condition"] == "service_healthy" and "healthcheck" not in services[other]:
            yield f"it waits for {other}, which has no health check"


def faults_of_provisioning(services: dict[str, Any]) -> Iterator[str]:
    """Grafana's files must name the folder and the server that the stack gives it."""
    text = "".join(file.read_text() for file in PROVISIONING.glob("*/*.yml"))
    folders = re.findall(r"(?m)^ +path: (\S+)$", text)
    mounts = {volume["target"] for volume in services["grafana"]["volumes"]}
    if not folders or not mounts.issuperset(folders):
        yield f"grafana: the dashboards' folder {folders} is not mounted"
    sources = re.findall(r"(?m)^ +url: http://([\w-]+):(\d+)$", text)
    served = {
        (name, str(it["target"])) for name in services for it in services[name].get("ports", [])
    }
    if not sources or not served.issuperset(sources):
        yield f"grafana: no service answers at its data source {sources}"


def check_compose() -> None:
    folder = database_servers.programs("compose", COMPOSE).parent
    program = next(path for path in folder.rglob("docker-compose") if path.is_file())
    command = [str(program), "--file", str(DOCKER / "compose.yaml"), "config", "--format", "json"]
    stack = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    services = stack["services"]
    faults = [f"{name}: {it}" for name in services for it in faults_of(services[name], services)]
    faults += faults_of_provisioning(services)
    files = [secret["file"] for secret in stack["secrets"].values()]
    faults += [f"{file} does not exist" for file in files if not Path(file).exists()]
    if faults:
        sys.exit("\n".join(["docker/compose.yaml:", *faults]))
    print(f"docker/compose.yaml is valid, with {len(services)} services")


def check_kubernetes() -> None:
    program = install.environment("kubernetes", VALIDATOR) / "bin" / "kubernetes-validate"
    subprocess.run([program, "--strict", DOCKER / "kubernetes.yaml"], check=True)


def check_prometheus() -> None:
    """Only the syntax, since the rules are at the container's path."""
    check = ["promtool", "check", "config", "--syntax-only", str(DOCKER / "stack/prometheus.yml")]
    subprocess.run([sys.executable, install.HERE / "stack.py", *check], check=True)


if __name__ == "__main__":
    check_compose()
    check_prometheus()
    check_kubernetes()
