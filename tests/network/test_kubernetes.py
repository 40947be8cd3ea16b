"""The StatefulSet's own arguments and variables, run as daemons with this test as the kubelet."""

import re
import signal
from contextlib import ExitStack

import pytest
import yaml

from tests.harness import ROOT, Program
from tests.namespaces import Namespace

pytestmark = pytest.mark.anyio

SERVICE, SET = yaml.safe_load_all((ROOT / "server/deploy/kubernetes.yaml").read_text())
POD = SET["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
NAMES = [f"{SET['metadata']['name']}-{index}" for index in range(SET["spec"]["replicas"])]
TOKEN = "from-the-secret"

# The checkout may be closed to the pod's user, so a first worker loads all that is needed.
RUN_CONTAINER = """
    async def warm_up():
        async with tx.Worker("warm", listen="localhost:0"):
            pass
    asyncio.run(warm_up())
    from tensorex_server.cli.main import main
    from tests.namespaces import use_hosts_file
    hosts, user, *sys.argv = argv
    use_hosts_file(hosts)
    os.chmod("/etc/hosts", 0o644)
    os.setgroups([]); os.setgid(int(user)); os.setuid(int(user))
    main()
"""
PROBE_AND_TRADE = """
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc
    token, port, *ips = argv
    addresses = [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips]
    for address in addresses:
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 20)
            assert answer.status == answer.SERVING
    nodes = [tx.blocking.connect(address, token=token) for address in addresses]
    for sender, receiver in zip(nodes, nodes[1:] + nodes[:1]):
        sender.send("x", noise(), to=receiver.name)
        assert_same(receiver.recv("x", src=sender.name), noise())
        print(sender.name)
"""


def start_pod(host, index, ips):
    fields = {
        "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
        "metadata.name": NAMES[index],
        "metadata.namespace": "lab",
        "status.podIP": ips[index],
    }
    env = {
        each["name"]: fields[source["fieldRef"]["fieldPath"]] if "fieldRef" in source else TOKEN
        for each in CONTAINER["env"]
        for source in [each["valueFrom"]]
    }
    line = CONTAINER["command"] + CONTAINER["args"]
    line = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], word) for word in line]
    domain = f"{SERVICE['metadata']['name']}.lab.svc"
    hosts = "\n".join(f"{ip} {name}.{domain}" for ip, name in zip(ips, NAMES, strict=True))
    user = POD["securityContext"]["runAsUser"]
    return host.start(Program, RUN_CONTAINER, hosts, user, *line, env=env)


def test_the_service_names_the_pods_and_their_ports():
    assert SERVICE["spec"]["clusterIP"] == "None"
    assert SET["spec"]["serviceName"] == SERVICE["metadata"]["name"]
    assert SERVICE["spec"]["selector"] == SET["spec"]["template"]["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert {port["name"]: port["port"] for port in SERVICE["spec"]["ports"]} == ports


@pytest.mark.parametrize("prefix", ["10.0.0.", "fd00::"])
async def test_the_pods_pass_their_probes_trade_and_stop(prefix):
    ips = [f"{prefix}{index + 1}" for index in range(len(NAMES))]
    (port,) = {value["grpc"]["port"] for key, value in CONTAINER.items() if key.endswith("Probe")}
    with Namespace() as host, ExitStack() as stack:
        host.run(*[f"ip address add {ip} dev lo" for ip in ips])
        pods = [stack.enter_context(start_pod(host, index, ips)) for index in range(len(ips))]
        for pod in pods:
            await pod.line()
        listening = [line.split()[3] for line in host.run("ss -Hltn").splitlines()]
        declared = [str(each["containerPort"]) for each in CONTAINER["ports"]] * len(pods)
        assert sorted(each.rpartition(":")[2] for each in listening) == sorted(declared)
        with host.start(Program, PROBE_AND_TRADE, TOKEN, port, *ips) as user:
            names = [await user.line() for _ in pods]
            await user.succeeds()
        assert names == ["worker", "worker:1", "worker:2"]
        for pod in pods:
            pod.signal(signal.SIGTERM)
        for pod in pods:
            await pod.succeeds()
