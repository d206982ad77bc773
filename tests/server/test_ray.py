"""Ray looks up its address over the network, so its cluster runs where there is only loopback."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from forerun.errors import ForerunError
from forerun.server.ray import build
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
        ({"api_key": ""}, "API key"),
    ],
)
def test_bad_arguments_are_refused_before_any_replica_starts(args, cause):
    with pytest.raises(ForerunError, match=cause):
        build(args)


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
