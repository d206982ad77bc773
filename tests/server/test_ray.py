"""Ray looks up its address over the network, so its cluster runs where there is only loopback."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.server import ray as replicas
from forerun.server.access import Access
from forerun.server.ray import build
from forerun.settings import Settings
from tests.server.harness import ROOT, environment

# The PID namespace ends every process of the cluster together with the scenarios.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),
]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({"modle": "x"}, "modle"),
        ({"threads": 2}, "num_cpus"),
        ({"gamma": "long"}, "gamma"),
        ({"dtype": "q3"}, "dtype"),
        ({"top_p": 2}, "top_p"),
        ({"reasoning": "hidden"}, "'separate' or 'inline'"),
        ({"chat_template": "missing.jinja"}, "missing.jinja"),
        ({"api_key": ""}, "API key"),
    ],
)
def test_bad_arguments_are_refused_before_any_replica_starts(args, cause):
    with pytest.raises(ForerunError, match=cause):
        build(args)


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # as Ray is imported
@pytest.mark.parametrize(("device", "gpus"), [("cuda", 1), ("cuda:1", None), ("cpu", None)])
def test_a_cuda_replica_reserves_a_gpu(device, gpus):
    pytest.importorskip("ray")
    deployment = build({"device": device})._bound_deployment
    assert deployment.ray_actor_options.get("num_gpus") == gpus


@pytest.mark.parametrize("reserved", [{"CPU": 2}, {"CPU": 2, "GPU": 0.5}])
def test_a_cuda_replica_that_was_given_no_gpu_says_so(monkeypatch, reserved):
    ray = pytest.importorskip("ray")
    context, log = Mock(get_assigned_resources=lambda: reserved), Mock(handlers=[])
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(replicas, "logging", Mock(getLogger=lambda _: log))
    monkeypatch.setattr(replicas, "load_runtime", Mock())
    replicas._Replica(Settings(device="cuda"), Access("sesame"), None, Options())
    assert ("num_gpus" in str(log.warning.call_args_list)) == ("GPU" not in reserved)


@pytest.mark.parametrize("args", [{}, {"memory": "8GB"}, {"memory": 2**33}])
def test_memory_reaches_the_settings(monkeypatch, args):
    monkeypatch.setattr(replicas, "Settings", dict)
    settings, *_ = replicas._read(args)
    assert settings.get("memory") == args.get("memory")


@pytest.mark.timeout(600)
def test_a_cluster_of_two_replicas(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("the ray extra is not installed")
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or error
        pytest.skip(f"no network namespace with only loopback can be made here: {reason}")
    scenarios = Path(__file__).with_name("ray_scenarios.py")
    options = [
        "-qx",
        "--tb=short",
        "--durations=3",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path / 'inner'}",
    ]
    done = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "pytest", *options, str(scenarios)],
        cwd=ROOT,
        env=environment(PYTEST_ADDOPTS=""),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
