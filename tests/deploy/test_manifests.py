"""What the chart renders, and the files for one host. No container engine is needed, and none is used."""

import base64
import json
import tomllib

import pytest
import yaml

from tests.deploy.release import CHART
from tidegate.config.file import load_config, make_config

ROOT = CHART.parents[2]
WRITES = {"create", "update", "patch", "delete"}
on_helm = pytest.mark.kubernetes


def config_of(objects, directory):
    for name, secret in objects["Secret", None, "tidegate"]["data"].items():
        (directory / name).write_bytes(base64.b64decode(secret))
    text = objects["ConfigMap", None, "tidegate"]["data"]["tidegate.yaml"]
    return make_config(yaml.safe_load(text.replace("/etc/tidegate/secrets", str(directory))))


def writes(role):
    rules = (rule for rule in role["rules"] if WRITES & set(rule["verbs"]))
    return {(*rule["resources"], *rule.get("resourceNames", ())) for rule in rules}


@on_helm
@pytest.mark.parametrize(
    ("image", "scale_out", "shutdown"),
    [
        (yaml.safe_load((CHART / "values.yaml").read_text())["example"]["image"], True, True),
        ("mirror.example:5000/vllm/vllm-openai-cpu:v0.30.0-x86_64", True, True),
        ("vllm/vllm-openai:latest", True, True),
        ("vllm/vllm-openai:v0.29.0", False, True),
        ("vllm/vllm-openai:v0.9.2", False, False),
        ("example.com/our-vllm:v2.0.0", False, True),
    ],
)
def test_the_example_gets_the_flags_that_its_image_is_known_to_have(render, image, scale_out, shutdown):
    pod = render(example={"image": image})["Deployment", None, "tidegate-example"]["spec"]["template"]["spec"]
    flags = pod["containers"][0]["args"]
    assert ("--enable-scale-out" in flags, "--shutdown-timeout=120" in flags) == (scale_out, shutdown)


@on_helm
def test_the_default_values_give_a_config_that_the_gateway_takes(render, tmp_path):
    objects = render()
    config = config_of(objects, tmp_path)
    assert ("Deployment", None, config.models["example"].replicas.kubernetes.deployment) in objects
    pod = objects["Deployment", None, "tidegate"]["spec"]["template"]
    assert dict(each.split("=") for each in config.gateways.selector.split(",")) == pod["metadata"]["labels"]
    assert pod["spec"]["terminationGracePeriodSeconds"] > config.drain_timeout_s + 5
    assert pod["spec"]["securityContext"]["runAsNonRoot"]
    assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]
    assert not any(kind == "ServiceMonitor" for kind, *_ in objects)


@on_helm
def test_rights_reach_only_the_workloads_that_the_config_names(render, tmp_path):
    name = 'org/a "quoted": modèle'
    models = {name: {"replicas": {"kubernetes": {"namespace": "team", "statefulset": "big"}}}}
    models["elsewhere"] = {"replicas": {"urls": ["http://127.0.0.1:8000"]}}
    objects = render("--no-hooks", config={"models": models}, example={"enabled": False})
    assert config_of(objects, tmp_path).models.keys() == {name, "elsewhere"}
    assert {
        namespace: writes(role) for (kind, namespace, _), role in objects.items() if kind.endswith("Role")
    } == {
        None: {("nodes",), ("nodes/status",)},
        "default": {("events",)},
        "serving": {
            ("leases",),
            ("leases", "tidegate-state"),
            ("configmaps",),
            ("configmaps", "tidegate-state"),
        },
        "team": {("pods",), ("statefulsets/scale", "big")},
    }


@on_helm
def test_a_leaderworkerset_gets_rights_in_its_own_api_group_and_none_in_apps(render):
    models = {"m": {"replicas": {"kubernetes": {"namespace": "team", "leaderworkerset": "big"}}}}
    role = render(config={"models": models}, example={"enabled": False})["Role", "team", "serving-tidegate"]
    assert [
        (*rule["apiGroups"], *rule["resources"], *rule["resourceNames"], *rule["verbs"])
        for rule in role["rules"]
        if rule["apiGroups"] not in ([""], ["autoscaling"])
    ] == [
        ("leaderworkerset.x-k8s.io", "leaderworkersets", "big", "list", "watch"),
        ("leaderworkerset.x-k8s.io", "leaderworkersets/scale", "big", "get", "patch"),
    ]


@on_helm
def test_only_a_model_with_a_rollout_lets_the_gateway_change_its_deployment(render):
    models = {name: {"replicas": {"kubernetes": {"namespace": name, "deployment": "m"}}} for name in "ab"}
    models["b"]["rollout"] = {}
    objects = render(config={"models": models}, example={"enabled": False})
    plain, rolling = (writes(objects["Role", name, "serving-tidegate"]) for name in "ab")
    assert rolling - plain == {("deployments", "m"), ("replicasets/scale",)}


@on_helm
def test_only_remediation_lets_the_gateway_run_jobs(render, tmp_path):
    plain, repairing = render(), render(config={"gpu_health": {"remediation": {}}})
    role = "Role", "serving", "tidegate"
    assert writes(repairing[role]) - writes(plain[role]) == {("jobs",)}
    labels = repairing["DaemonSet", None, "tidegate-agent"]["spec"]["selector"]["matchLabels"]
    selector = config_of(repairing, tmp_path).gpu_health.agent_selector
    assert dict(each.split("=") for each in selector.split(",")) == labels


@on_helm
def test_node_notices_alone_need_only_the_nodes(render):
    objects = render(agent={"enabled": False}, config={"gpu_health": {"node_notices": True}})
    assert writes(objects["ClusterRole", None, "serving-tidegate"]) == {("nodes",)}
    assert ("Role", "default", "serving-tidegate") not in objects


@on_helm
def test_without_the_agent_nothing_reaches_beyond_the_namespace(render):
    objects = render(agent={"enabled": False})
    assert {namespace for kind, namespace, _ in objects if "Role" in kind} == {"serving"}


@on_helm
def test_gpu_pods_fit_a_cluster_with_its_own_labels_and_runtime(render):
    runtime, labels = {"runtimeClassName": "nvidia"}, {"nvidia.com/gpu.present": None, "pool": "gpus"}
    objects = render(agent=runtime | {"nodeSelector": labels}, example=runtime)
    agent = objects["DaemonSet", None, "tidegate-agent"]["spec"]["template"]["spec"]
    example = objects["Deployment", None, "tidegate-example"]["spec"]["template"]["spec"]
    assert agent["nodeSelector"] == {"pool": "gpus"}
    assert agent["runtimeClassName"] == example["runtimeClassName"] == "nvidia"


@on_helm
def test_an_empty_list_of_peers_lets_nobody_in(render):
    policy = render(networkPolicy={"clients": [], "operators": []})["NetworkPolicy", None, "tidegate"]
    assert [rule["ports"] for rule in policy["spec"]["ingress"]] == [[{"port": 8082}]]


@on_helm
def test_the_api_server_accepts_persistence_and_the_monitor_finds_its_ports(render, plane):
    objects = render(gateway={"persistence": {"enabled": True}}, serviceMonitor={"enabled": True})
    gateways = json.dumps(objects["StatefulSet", None, "tidegate"])
    plane.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=gateways)
    monitor = objects["ServiceMonitor", None, "tidegate"]["spec"]
    wanted = monitor["selector"]["matchLabels"].items()
    services = [o for (kind, *_), o in objects.items() if kind == "Service"]
    ports = {
        p["name"] for o in services if wanted <= o["metadata"]["labels"].items() for p in o["spec"]["ports"]
    }
    assert {endpoint["port"] for endpoint in monitor["endpoints"]} == ports - {"http"} == {"admin", "agent"}


@on_helm
@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"gateway": {"replica": 2}}, "replica"),
        ({"agent": {"port": 70000}}, "port"),
        ({"config": {"listen": "0.0.0.0:80"}}, "listen"),
        ({"example": {"enabled": False}}, "There is no model to serve"),
        ({"ipFamily": "6"}, "ipFamily"),
        ({"ingress": {"enabled": True, "hosts": ["llm.example"]}}, "anyone call with no key"),
        ({"httpRoute": {"enabled": True, "parentRefs": [{"name": "a"}]}}, "anyone call with no key"),
        ({"ingress": {"enabled": True}, "gateway": {"exposeWithoutKeys": True}}, "ingress.hosts"),
        ({"httpRoute": {"enabled": True}, "gateway": {"exposeWithoutKeys": True}}, "httpRoute.parentRefs"),
        ({"tls": {"secretName": "a"}, "config": {"tls": {"cert_file": "a"}}}, "not both"),
    ],
)
def test_wrong_values_are_refused_by_name(helm, values, complaint):
    done = helm(values)
    assert done.returncode != 0
    assert complaint in done.stderr


def test_the_compose_config_is_one_that_the_gateway_takes(monkeypatch):
    monkeypatch.setenv("TIDEGATE_ADMIN_TOKEN", "a token")
    config = load_config(ROOT / "deploy/compose/config/tidegate.yaml")
    services = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text())["services"]
    assert services["gateway"]["ports"] == [
        f"127.0.0.1:{a.port}:{a.port}" for a in (config.listen, config.admin_listen)
    ]
    assert float(services["gateway"]["stop_grace_period"].removesuffix("s")) > config.drain_timeout_s
    assert config.gpu_health.agents[0].url == "http://gpu-agent:9477"
    assert "0.0.0.0:9477" in services["gpu-agent"]["command"]


def test_the_image_is_built_from_every_package_at_the_charts_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    lines = (ROOT / "deploy/Dockerfile.dockerignore").read_text().splitlines()
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {f"!{name}" for name in (*packages, "hatch_build.py")} <= set(lines)
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["project"]["version"]


@on_helm
def test_with_tls_the_probes_and_prometheus_use_it(render):
    tls = {"cert_file": "/tls/tls.crt", "key_file": "/tls/tls.key"}
    objects = render(config={"tls": tls}, serviceMonitor={"enabled": True, "tlsConfig": {"serverName": "a"}})
    (container,) = objects["Deployment", None, "tidegate"]["spec"]["template"]["spec"]["containers"]
    assert {probe["httpGet"]["scheme"] for name, probe in container.items() if "Probe" in name} == {"HTTPS"}
    endpoint = objects["ServiceMonitor", None, "tidegate"]["spec"]["endpoints"][0]
    assert (endpoint["scheme"], endpoint["tlsConfig"]) == ("https", {"serverName": "a"})


@on_helm
@pytest.mark.parametrize("names", [["one"], ["one", "two"]])
def test_the_gateways_may_scale_each_job_that_borrows_gpus(render, tmp_path, names):
    jobs = [{"kubernetes": {"namespace": "training", "deployment": name}} for name in names]
    objects = render(config={"gpus": {"total": 8, "lend": jobs if jobs[1:] else jobs[0]}})
    assert [job.label for job in config_of(objects, tmp_path).gpus.lend] == names
    assert writes(objects["Role", "training", "serving-tidegate"]) == {
        ("deployments/scale", n) for n in names
    }


def pod_of(objects, component):
    (pod,) = (
        o["spec"]["template"]
        for o in objects.values()
        if o["kind"] in ("Deployment", "DaemonSet")
        and o["metadata"]["labels"]["app.kubernetes.io/component"] == component
    )
    return pod["metadata"], pod["spec"], pod["spec"]["containers"][0]


@on_helm
def test_each_pod_takes_the_users_placement_variables_and_volumes(render):
    placement = {"nodeSelector": {"pool": "a"}, "affinity": {"podAffinity": {}}, "priorityClassName": "high"}
    volume, mount = {"name": "mine", "emptyDir": {}}, {"name": "mine", "mountPath": "/mine"}
    replaced = {"gateway": "TMPDIR", "agent": "NVIDIA_VISIBLE_DEVICES", "example": "HOME"}
    values = {
        component: placement
        | {"volumes": [volume], "volumeMounts": [mount], "podAnnotations": {"team": "a"}}
        | {"env": [{"name": name, "value": "mine"}], "resources": {"limits": {"memory": "9Gi"}}}
        for component, name in replaced.items()
    }
    values["example"]["tolerations"] = [{"key": "spot", "operator": "Exists"}]
    objects = render(**values)
    for component, name in replaced.items():
        metadata, spec, container = pod_of(objects, component)
        assert (spec["nodeSelector"]["pool"], spec["priorityClassName"]) == ("a", "high")
        assert (spec["affinity"], metadata["annotations"]["team"]) == (placement["affinity"], "a")
        assert volume in spec["volumes"] and mount in container["volumeMounts"]
        assert [each["value"] for each in container["env"] if each["name"] == name] == ["mine"]
        assert container["resources"]["limits"]["memory"] == "9Gi"
    _, spec, container = pod_of(objects, "example")
    assert [each["key"] for each in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1


@on_helm
def test_on_gke_the_agent_finds_its_nodes_and_the_drivers_library(render):
    _, spec, container = pod_of(render("-f", CHART.parent / "values/gke.yaml"), "agent")
    assert "nodeSelector" not in spec and "gke-accelerator" in str(spec["affinity"])
    libraries = next(each["value"] for each in container["env"] if each["name"] == "LD_LIBRARY_PATH")
    assert libraries in [f"{mount['mountPath']}/lib64" for mount in container["volumeMounts"]]


@on_helm
def test_with_nri_the_annotation_names_the_agents_container(render):
    metadata, _, container = pod_of(render("-f", CHART.parent / "values/nri.yaml"), "agent")
    assert f"nvidia.cdi.k8s.io/container.{container['name']}" in metadata["annotations"]


@on_helm
def test_with_dra_pods_claim_their_gpus_and_another_count_makes_another_template(render):
    names = set()
    for gpus in (1, 2):
        objects = render("-f", CHART.parent / "values/dra.yaml", example={"gpus": gpus})
        for component, wanted in (("agent", {"adminAccess": True}), ("example", {"count": gpus})):
            _, spec, container = pod_of(objects, component)
            names.add(name := spec["resourceClaims"][0]["resourceClaimTemplateName"])
            (request,) = objects["ResourceClaimTemplate", None, name]["spec"]["spec"]["devices"]["requests"]
            assert wanted.items() <= request["exactly"].items()
            assert container["resources"]["claims"] == [{"name": spec["resourceClaims"][0]["name"]}]
            assert "nvidia.com/gpu" not in str(container["resources"])
    assert len(names) == 3


@on_helm
def test_routes_reach_the_client_port_alone_and_wait_for_the_longest_answer(render, tmp_path):
    objects = render(
        gateway={"exposeWithoutKeys": True, "service": {"port": 80}},
        ingress={"enabled": True, "hosts": ["llm.example"]},
        httpRoute={"enabled": True, "parentRefs": [{"name": "public"}]},
    )
    ingress, (rule,) = (
        objects["Ingress", None, "tidegate"],
        objects["HTTPRoute", None, "tidegate"]["spec"]["rules"],
    )
    (path,) = ingress["spec"]["rules"][0]["http"]["paths"]
    assert path["backend"]["service"] == {"name": "tidegate", "port": {"number": 80}}
    assert rule == {"backendRefs": [{"name": "tidegate", "port": 80}], "timeouts": {"request": "0s"}}
    nginx = {key.rpartition("/")[2]: value for key, value in ingress["metadata"]["annotations"].items()}
    assert nginx["proxy-buffering"] == "off"
    assert int(nginx["proxy-read-timeout"]) > config_of(objects, tmp_path).limits.request_time_s


@on_helm
def test_the_prometheus_rule_is_the_one_file_of_alerts(render):
    rules = ROOT / "deploy/prometheus/alerts.yaml"
    assert rules.samefile(CHART / "alerts.yaml")
    rule = render(prometheusRule={"enabled": True, "labels": {"release": "a"}})[
        "PrometheusRule", None, "tidegate"
    ]
    assert (rule["spec"], rule["metadata"]["labels"]["release"]) == (yaml.safe_load(rules.read_text()), "a")


@on_helm
def test_batches_and_responses_go_to_the_shared_volume_and_keep_their_other_settings(render, tmp_path):
    objects = render(sharedVolume={"enabled": True}, config={"batches": {"keep": "1d"}})
    config, (_, spec, container) = config_of(objects, tmp_path), pod_of(objects, "gateway")
    (volume,) = (each for each in spec["volumes"] if "persistentVolumeClaim" in each)
    (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"])
    assert {str(config.batches.dir.parent), str(config.responses.dir.parent)} == {mount}
    assert config.batches.keep_s == 86400
    claim = objects["PersistentVolumeClaim", None, volume["persistentVolumeClaim"]["claimName"]]
    assert claim["spec"]["accessModes"] == ["ReadWriteMany"]

    objects = render(sharedVolume={"enabled": True, "holds": ["batches"], "existingClaim": "ours"})
    assert config_of(objects, tmp_path).responses.dir is None
    assert not any(kind == "PersistentVolumeClaim" for kind, *_ in objects)


@on_helm
def test_with_ipv6_nothing_listens_on_ipv4(render):
    objects = render(ipFamily="IPv6")
    assert "0.0.0.0" not in str(objects) and "127.0.0.1" not in str(objects)
    assert "--host=::" in pod_of(objects, "example")[2]["args"]
    assert [o["spec"]["ipFamilies"] for o in objects.values() if o["kind"] == "Service"] == [["IPv6"]] * 3


@on_helm
def test_a_certificates_secret_serves_the_gateway_its_probes_prometheus_and_commands_in_the_pod(render):
    objects = render(tls={"secretName": "cert", "caKey": "ca.crt"}, serviceMonitor={"enabled": True})
    _, spec, container = pod_of(objects, "gateway")
    (volume,) = (each["name"] for each in spec["volumes"] if each.get("secret") == {"secretName": "cert"})
    (mount,) = (each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume)
    config = yaml.safe_load(objects["ConfigMap", None, "tidegate"]["data"]["tidegate.yaml"])
    assert config["tls"] == {"cert_file": f"{mount}/tls.crt", "key_file": f"{mount}/tls.key"}
    assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    name = "tidegate.serving.svc"
    assert {"name": "TIDEGATE_ADMIN", "value": f"https://{name}:8081"} in container["env"]
    assert spec["hostAliases"] == [{"ip": "127.0.0.1", "hostnames": [name]}]
    assert objects["ServiceMonitor", None, "tidegate"]["spec"]["endpoints"][0]["tlsConfig"] == {
        "serverName": name,
        "ca": {"secret": {"name": "cert", "key": "ca.crt"}},
    }


@on_helm
def test_idle_checks_get_what_they_need_and_only_when_asked_for(render, helm):
    def pod(**agent):
        return render(agent=agent)["DaemonSet", None, "tidegate-agent"]["spec"]["template"]["spec"]

    assert "hostPID" not in pod()
    assert "raise agent.resources.limits.memory" in helm({"agent": {"idleCheck": "6h"}}).stderr
    spec = pod(idleCheck="6h", image="torch:1", resources={"limits": {"memory": "8Gi"}})
    [agent] = spec["containers"]
    assert (spec["hostPID"], agent["image"], agent["command"][-1]) == (True, "torch:1", "--idle-check=6h")
    assert {"name": "NVIDIA_DRIVER_CAPABILITIES", "value": "compute,utility"} in agent["env"]
    assert agent["volumeMounts"][-1] == {"name": spec["volumes"][-1]["name"], "mountPath": "/tmp"}
