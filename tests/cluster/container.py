"""Turns a pod's first container into a local command, with no container engine.

A pod has a directory and a loopback address of its own. In its arguments, variables and mounted
ConfigMaps, each mount path is rewritten to lie in that directory, and 0.0.0.0 becomes that address.
It knows only as much of a pod's spec as the chart and the tests use.
"""

import base64
import os
import re
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
_ENGINE_FLAGS = ("--port", "--served-model-name", "--max-num-seqs", "--scheduling-policy", "--api-key")


def simulated_engine(argv, env, ip):
    """Stands in for a vLLM image. Flags for the simulation itself go in the variable SIM_FLAGS."""
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    flags = [f"{word}={words[at + 1]}" for at, word in enumerate(words) if word in _ENGINE_FLAGS]
    engine = [sys.executable, "-m", "loadtests.engine", f"--host={ip}", "--port=8000"]
    return [*engine, *flags, *env.get("SIM_FLAGS", "").split()]


def tidegate(argv, env, ip):
    return [str(Path(sys.executable).with_name("tidegate")), *argv[argv[:1] == ["tidegate"] :]]


IMAGES = {"vllm": simulated_engine, "tidegate": tidegate}
"""By a part of the image's name. Any other image runs its command as it is."""


class Container:
    def __init__(self, plane, pod, ip, directory):
        self._plane, self._pod, self._ip, self._directory = plane, pod, ip, directory
        self._namespace = pod["metadata"]["namespace"]
        self.spec = pod["spec"]["containers"][0]
        self._mounts = [m for m in self.spec.get("volumeMounts", ()) if "kube-api-access" not in m["name"]]

    def prepare(self):
        """Returns the command and its environment."""
        self.mount()
        account, kubeconfig = self._pod["spec"]["serviceAccountName"], self._directory / "kubeconfig"
        env = {
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
            "PYTHONPATH": str(REPOSITORY),
            "PYTHONUNBUFFERED": "1",
            "HOME": str(self._directory),
            "HOSTNAME": self._pod["metadata"]["name"],
            "KUBECONFIG": str(self._plane.kubeconfig_for(self._namespace, account, kubeconfig)),
        }
        for variable in self.spec.get("env", ()):
            source = variable.get("valueFrom")
            env[variable["name"]] = (
                self._look_up(source) if source else self._expand(variable.get("value", ""), env)
            )
        argv = [
            self._expand(word, env) for word in (*self.spec.get("command", ()), *self.spec.get("args", ()))
        ]
        image = self.spec["image"].rpartition("/")[2]
        run = next((run for name, run in IMAGES.items() if name in image), None)
        return run(argv, env, self._ip) if run else argv, env

    def mount(self):
        """Call it again to pass on changed ConfigMaps and Secrets."""
        volumes = {volume["name"]: volume for volume in self._pod["spec"].get("volumes", ())}
        for mount in self._mounts:
            volume, target = volumes[mount["name"]], self._inside(mount["mountPath"])
            target.parent.mkdir(parents=True, exist_ok=True)
            if "hostPath" in volume:
                if not target.is_symlink():  # to the node's directory, never to this machine's own path
                    node = self._directory.parents[1] / "nodes" / self._pod["spec"]["nodeName"]
                    target.symlink_to(node / volume["hostPath"]["path"].lstrip("/"))
            else:
                target.mkdir(exist_ok=True)
                for name, text in self._files(volume).items():
                    if not (target / name).exists() or (target / name).read_text() != text:
                        (target / ".new").write_text(text)
                        (target / ".new").replace(target / name)

    def port(self, port):
        named = {each.get("name"): each["containerPort"] for each in self.spec.get("ports", ())}
        return named.get(port, port)

    def _files(self, volume):
        if source := volume.get("configMap"):
            data = self._data("configMap", source["name"])
            return {name: self._localise(text) for name, text in data.items()}
        if source := volume.get("secret"):
            return self._data("secret", source["secretName"])
        return {}

    def _data(self, kind, name):
        data = self._plane.get(f"/api/v1/namespaces/{self._namespace}/{kind.lower()}s/{name}").get("data", {})
        return (
            {key: base64.b64decode(text).decode() for key, text in data.items()} if kind == "secret" else data
        )

    def _look_up(self, source):
        if reference := source.get("secretKeyRef"):
            return self._data("secret", reference["name"])[reference["key"]]
        value = self._pod | {"status": {"podIP": self._ip, "hostIP": "127.0.0.1"}}
        for plain, quoted in re.findall(r"(\w+)|\['(.*?)'\]", source["fieldRef"]["fieldPath"]):
            value = value[plain or quoted]
        return value

    def _expand(self, text, env):
        return re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), self._localise(text))

    def _localise(self, text):
        if paths := "|".join(re.escape(mount["mountPath"].rstrip("/")) for mount in self._mounts):
            text = re.sub(
                rf"(?<![\w/.-])({paths})(?![\w.-])", lambda match: str(self._inside(match[1])), text
            )
        return text.replace("0.0.0.0", self._ip)

    def _inside(self, path):
        return self._directory / path.lstrip("/")
