"""Describes what the importable Hotseat offers to other programs.

The same code describes a release, for the record, and today's source, for the tests. So it imports nothing from Hotseat
at the top, and uses only the test helpers that do not either. Each description maps a name to a set of traits.
"""

import argparse
import contextlib
import hashlib
import importlib
import inspect
import json
import os
import pkgutil
import re
import signal
import subprocess
import sys
import threading
import typing
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import pydantic
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.faulty import faulty
from tests.support.server import Server, manifest

# Where each internal name is today, and then where the recorded releases have it.
LOCATIONS = {
    "main": ["hotseat_server.cli.main:main", "hotseat_server.cli:main"],
    "parser": ["hotseat_server.cli.arguments:make_parser", "hotseat_server.arguments:make_parser"],
    "operator main": ["hotseat_operator.cli:main"],
    "operator parser": ["hotseat_operator.cli:make_parser"],
    "operator config": ["hotseat_operator.config.settings:OperatorConfig", "hotseat_operator.config:OperatorConfig"],
    "operator metrics": ["hotseat_operator.monitoring.metrics:OperatorMetrics", "hotseat_operator.metrics:Metrics"],
    "make template": ["hotseat_operator.workloads.templates:make", "hotseat_operator.templates:make"],
    "parse spec": ["hotseat_spec.manifest:parse_spec"],
    "revision": ["hotseat_spec.assignment:Revision"],
    "assignment": ["hotseat_spec.assignment:Assignment"],
    "last good": ["hotseat_spec.status:Release"],
    "server status": ["hotseat_spec.server_status:ServerStatus"],
    "server phase": ["hotseat_spec.server_status:ServerPhase", "hotseat_spec.server_status:Phase"],
    "ModelServer phase": ["hotseat_spec.status:Phase"],
    "model settings": ["hotseat_spec.settings:ModelSettings"],
    "engine settings": ["hotseat_spec.settings:EngineSettings"],
}
UNDOCUMENTED_PATHS = ("/", "/docs", "/redoc", "/openapi.json", "/page/facts")
METHODS = ("GET", "POST", "PUT", "DELETE")
# One body that suits every route that reads a prompt. Routes ignore the fields that are not theirs.
BODY = {"prompt": "Hi", "max_tokens": 1, "max_length": 1, "ignore_eos": True, "tokens": [72], "ids": [72]}
CHAT_BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "ignore_eos": True}
CHART_DEFAULTS = {"env": [{"name": "HF_ENDPOINT", "value": "https://hub.example"}], "nodeSelector": {"zone": "a"}}


def describe(model, scratch):
    """Every description, by its section. `model` is the folder of a tiny model."""
    with Server(scratch, "-f", _write(scratch / "chat.yaml", manifest(model)), "--admin-key", "root", key="root") as up:
        # These need no server, so they run while it starts.
        sections = {
            "flags": flags(),
            "exit codes": exit_codes(scratch),
            "ModelServer fields": model_server_fields(),
            "records": records(),
            "chart values": chart_values(),
            "library": library(model),
            "identifiers": identifiers(),
        }
        up.settled()
        sections["routes"] = routes(up)
        batch_metrics, sections["exit codes"]["batch, SIGTERM"] = _stopped_batch(scratch, signal.SIGTERM)
        _, sections["exit codes"]["batch, SIGINT"] = _stopped_batch(scratch, signal.SIGINT)
        sections["metrics"] = metrics(up.http.get("/metrics").text, _operator_metrics(), batch_metrics)
        sections["records"]["default state folder"] = _state_folders(scratch, up)
        up.process.terminate()
        sections["exit codes"]["serve, SIGTERM"] = {str(up.process.wait())}
    return sections


def missing(recorded, offered):
    """The recorded traits that are no longer offered, as lines of text. Any string covers a choice of strings."""
    return [
        f"{name}: {trait}"
        for name, traits in recorded.items()
        for trait in sorted(set(traits) - offered.get(name, set()))
        if not (trait.startswith('="') and "string" in offered.get(name, ()))
    ]


def locate(name):
    for location in LOCATIONS[name]:
        with contextlib.suppress(ModuleNotFoundError, AttributeError):
            return pkgutil.resolve_name(location)
    raise LookupError(f"The {name} has moved. Put its new location first in LOCATIONS.")


def flags():
    found = {}

    def visit(parser, command):
        found[command] = {"command"}
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for name, subparser in action.choices.items():
                    visit(subparser, f"{command} {name}")
                continue
            traits = {f"takes {1 if action.nargs is None else action.nargs}"}
            traits |= {f"={json.dumps(choice)}" for choice in action.choices or ()}
            traits |= set() if action.required else {"optional"}
            if action.default not in (None, argparse.SUPPRESS, [], False):
                traits.add(f"default {action.default}")
            found.update({f"{command} {flag}": traits for flag in action.option_strings or [action.metavar]})

    visit(locate("parser")(), "hotseat")
    visit(locate("operator parser")(), "hotseat-operator")
    return found


def exit_codes(scratch):
    def answer(call):
        return (200, {}) if call.command == "POST" else (403, b"")

    def file(name, text):
        return _write(scratch / name, text)

    good, bad = file("good.yaml", manifest("org/model")), file("bad.yaml", manifest("org/model", replicas="many"))
    with faulty(answer) as url:
        batch = ["batch", "--server", url, "--overwrite", "-o", scratch / "results.jsonl", "-i"]
        commands = {
            "--version": ["--version"],
            "no command": [],
            "serve, unknown flag": ["serve", "--no-such-flag"],
            "serve, port in use": ["serve", "--port", url.rpartition(":")[2]],
            "check, valid": ["check", "--offline", good],
            "check, invalid": ["check", "--offline", bad],
            "check, unknown GPU": ["check", "--gpu", "abacus", good],
            "check, seen only by pods": ["check", file("pvc.yaml", manifest("pvc://models/chat"))],
            "check, access refused": ["check", file("s3.yaml", manifest("s3://models/chat"))],
            "batch, all succeeded": [*batch, _one_request(scratch)],
            "batch, some failed": [*batch, file("oops.jsonl", "oops\n")],
            "batch, no input": [*batch, scratch / "absent.jsonl"],
            "batch, no output flag": ["batch", "--server", url],
        }
        with mock.patch.dict(os.environ, s3_environment(url) | {"no_proxy": "*"}):
            codes = {name: _exit_code("main", arguments) for name, arguments in commands.items()}
    codes["operator, no settings"] = _exit_code("operator main", [])
    codes["operator, unknown flag"] = _exit_code("operator main", ["--no-such-flag"])
    return {name: {str(code)} for name, code in codes.items()}


def s3_environment(url):
    """Points S3 at `url`, with none of the user's settings and no search for a cloud's credentials."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": "not-a-secret",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def model_server_fields():
    crd = yaml.safe_load((checkout() / "crds/modelservers.yaml").read_text())["spec"]
    found = {"names": {json.dumps(value) for value in (crd["group"], crd["scope"], *crd["names"].values())}}
    for version in crd["versions"]:
        found |= _fields(version["schema"]["openAPIV3Schema"], version["name"])
        found[f"{version['name']} columns"] = {column["name"] for column in version["additionalPrinterColumns"]}
        found[f"{version['name']} subresources"] = set(version["subresources"])
    return found


def records():
    """What one process writes for another, which may be of another version."""
    found = {}
    # The phases are listed apart, because a field that holds one may accept any string.
    for name in "server status", "server phase", "ModelServer phase", "assignment", "last good", "operator config":
        found |= _fields(pydantic.TypeAdapter(locate(name)).json_schema(), name)
    return found


def chart_values():
    chart = checkout() / "charts/hotseat"
    found = _fields(json.loads((chart / "values.schema.json").read_text()), "values")
    for path, value in _leaves(yaml.safe_load((chart / "values.yaml").read_text()), "values"):
        found[path].add(f"default {json.dumps(value)}")
    return found


def library(model):
    package = importlib.import_module("hotseat_engine")
    found = {f"hotseat_engine.{name}": {"in __all__"} for name in package.__all__}
    found |= _arguments("grammars.translate", pkgutil.resolve_name("hotseat_engine.grammars:translate"))
    for name in package.__all__:
        offered = getattr(package, name)
        found |= _arguments(name, offered)
        bases = (base for base in getattr(offered, "__mro__", ()) if base.__module__ == "builtins")
        found[f"hotseat_engine.{name}"] |= {f"is a {base.__name__}" for base in bases}
    found["LLM(**settings)"] = {*locate("model settings").model_fields, *locate("engine settings").model_fields}
    params = package.SamplingParams(max_tokens=1, ignore_eos=True)
    with package.LLM(model) as llm:
        (completion,), (delta,) = llm.generate(["Hi"], params), llm.stream("Hi", params)
        objects = {
            "LLM": llm,
            "LLM.stats()": llm.stats(),
            "LLM.tokenizer": llm.tokenizer,
            "SamplingParams": params,
            "Completion": completion,
            "Completion.samples[]": completion.samples[0],
            "Delta": delta,
            "ModelError": package.ModelError("BadConfig", "A message."),
            "RequestError": package.RequestError("A message."),
        }
        for name, instance in objects.items():
            for attribute in set(dir(instance)) - set(dir(Exception)):
                if not attribute.startswith("_") or attribute in ("__enter__", "__exit__"):
                    member = getattr(instance, attribute)
                    found[f"{name}.{attribute}"] = {"attribute"}
                    if inspect.ismethod(member) and not attribute.startswith("_"):
                        found |= _arguments(f"{name}.{attribute}", member)
    return found


def identifiers():
    found = {}
    configs = {"plain chart": {}, "chart with defaults": {"podDefaults": CHART_DEFAULTS}}
    for name, fields in yaml.safe_load((Path(__file__).parent / "specs.yaml").read_text()).items():
        spec = locate("parse spec")(fields)
        found[name] = {f"revision {locate('revision').of(spec).id}"}
        for chart, settings in configs.items():
            config = locate("operator config").model_validate({"serverImage": "example.com/server:0"} | settings)
            template = locate("make template")("chat", spec, config).model_dump()
            found[f"{name}, {chart}"] = {f"{field} {template[field]}" for field in ("id", "specHash", "chartHash")}
    return found


def routes(server):
    """Each route's request fields, from the OpenAPI document, and the status and fields of its answer."""
    document, found = server.http.get("/openapi.json").json(), {}
    definitions, aliases = document["components"].get("schemas", {}), _aliases()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            found |= {f"{route} ?{each['name']}": {each["in"]} for each in operation.get("parameters", ())}
            for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
                found |= _fields(content["schema"], f"{route} {media_type}", definitions, aliases)
    # The document leaves out the second paths of routes, and their second methods.
    paths = {*document["paths"], *UNDOCUMENTED_PATHS}
    paths |= {path.replace("/api/v1/", "/api/latest/").removeprefix("/v1") for path in paths}
    for path in sorted(paths):
        for method in METHODS:
            body = None if method == "GET" else CHAT_BODY if "chat" in path else BODY
            answer = server.http.request(method, re.sub(r"\{.*\}", "chat", path), json=body)
            if answer.status_code not in (404, 405):
                media_type = answer.headers["Content-Type"].partition(";")[0]
                found[f"{method} {path}"] = {f"status {answer.status_code}", media_type}
                if media_type == "application/json" and path != "/openapi.json":
                    found[f"{method} {path} answer"] = _keys(answer.json())
    return found


def metrics(*expositions):
    found = defaultdict(set)
    for family in (family for text in expositions for family in text_string_to_metric_families(text)):
        # The process's own metrics are the client library's, and differ between operating systems.
        if not family.name.startswith("process_") and not family.name.endswith("_created"):
            for sample in family.samples:
                found[sample.name] |= {family.type, *(f"label {label}" for label in sample.labels)}
                fixed = sample.labels.keys() & {"le", "result"}
                found[sample.name] |= {f"{label}={sample.labels[label]}" for label in fixed}
    return found


def checkout():
    return Path(importlib.import_module("hotseat_spec").__file__).parents[2]


def _write(path, text):
    path.write_text(text)
    return path


def _one_request(scratch):
    return _write(scratch / "requests.jsonl", json.dumps({"custom_id": "a", "url": "/v1/completions", "body": BODY}))


def _exit_code(command, arguments):
    """Runs a command in this process, and undoes what it does to the signal handlers and to standard output."""
    stdout = os.dup(1)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with mock.patch.object(sys, "argv", [command, *map(str, arguments)]):
            locate(command)()
    except SystemExit as exit:
        return 1 if isinstance(exit.code, str) else exit.code
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stopped_batch(scratch, number):
    """The metrics of a batch that waits for an answer, and its exit code after the signal."""
    arrived, ended = threading.Event(), threading.Event()

    def stall(call):
        arrived.set()
        ended.wait()

    with faulty(stall) as url:
        command = [sys.executable, "-m", "hotseat_server", "batch", "--server", url, "--enable-metrics", "--port=0"]
        command += ["-i", _one_request(scratch), "-o", scratch / "stopped.jsonl"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"no_proxy": "*"}) as batch:
            try:
                address = next(found[1] for line in batch.stderr if (found := re.search(r"Metrics: (\S+)", line)))
                assert arrived.wait(60)
                exposition = httpx.get(address, trust_env=False, timeout=60).text
                batch.send_signal(number)
                return exposition, {str(batch.wait(60))}
            finally:
                batch.kill()
                ended.set()


def _operator_metrics():
    watches, queue = SimpleNamespace(silences=lambda: {("pods", None): 0}), SimpleNamespace(depth=lambda: 0)
    return locate("operator metrics")({("default", "chat"): "Ready"}).render(watches, queue).decode()


def _state_folders(scratch, server):
    """The folder's name differs from run to run, so the record has the rule that gives it."""
    digest = hashlib.sha256(f"{scratch / 'chat.yaml'}:{server.http.base_url.port}".encode()).hexdigest()[:12]
    return {f"hotseat/{path.name}".replace(digest, "SHA256(MANIFEST:PORT)[:12]") for path in scratch.glob("hotseat/*")}


def _fields(schema, root, definitions=None, aliases=None):
    """Flattens a JSON schema. A field's traits are its types or values, its default, and whether it is optional."""
    found, definitions = defaultdict(set), definitions or schema.get("$defs") or schema.get("definitions")

    def visit(node, path, references):
        if not isinstance(node, dict):
            return
        if (reference := node.get("$ref")) and reference not in references:
            visit(definitions[reference.rpartition("/")[2]], path, {*references, reference})
        for member in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            visit(member, path, references)
        if values := node.get("enum") or ([node["const"]] if "const" in node else []):
            found[path] |= {f"={json.dumps(value)}" for value in values}
        elif kinds := node.get("type"):
            found[path] |= {kinds} if isinstance(kinds, str) else set(kinds)
        # The default of an object is made of its fields' defaults, and grows with every new field.
        if node.get("default") is not None and not isinstance(node["default"], dict):
            found[path].add(f"default {json.dumps(node['default'])}")
        for item in (node.get("items"), *node.get("prefixItems", ())):
            visit(item, f"{path}[]", references)
        visit(node.get("additionalProperties"), f"{path}.*", references)
        for name, field in node.get("properties", {}).items():
            found[f"{path}.{name}"] |= set() if name in node.get("required", ()) else {"optional"}
            found[f"{path}.{name}"] |= {f"alias {each}" for each in (aliases or {}).get((node.get("title"), name), ())}
            visit(field, f"{path}.{name}", references)

    visit(schema, root, set())
    return found


def _aliases():
    """The further names of request fields, by schema title and first name. A JSON schema shows only the first."""
    server = importlib.import_module("hotseat_server")
    for module in pkgutil.walk_packages(server.__path__, "hotseat_server."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    found, models = {}, [pydantic.BaseModel]
    while models:
        model = models.pop()
        models += model.__subclasses__()
        if model.__module__.startswith("hotseat_"):
            for field in model.model_fields.values():
                if isinstance(field.validation_alias, pydantic.AliasChoices):
                    first, *others = field.validation_alias.choices
                    found[model.__name__, first] = others
    return found


def _arguments(name, function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        traits = {"keyword"} if parameter.kind is parameter.KEYWORD_ONLY else {"keyword", f"position {position}"}
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            found[f"{name}({parameter.kind.description})"] = {"accepted"}
            continue
        if parameter.default is not parameter.empty:
            traits.add(f"default {parameter.default!r}")
        if typing.get_origin(parameter.annotation) is typing.Literal:
            traits |= {f"={json.dumps(value)}" for value in typing.get_args(parameter.annotation)}
        found[f"{name}({parameter.name})"] = traits
    return found


def _leaves(value, path):
    if isinstance(value, dict):
        return [leaf for name, inner in value.items() for leaf in _leaves(inner, f"{path}.{name}")]
    return [(path, value)]


def _keys(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, prefix)}
    fields = value if isinstance(value, dict) else {}
    return {key for name, inner in fields.items() for key in (prefix + name, *_keys(inner, f"{prefix}{name}."))}
