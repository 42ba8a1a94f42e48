import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.fitting import fit_model

from .devices import make_case


def launch_process(*arguments):
    command = [sys.executable, "-m", "tests.inference.devices", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"JAX_PLATFORMS": "cpu"}
    )


@pytest.mark.parametrize("mode", ["parallel", "sharded", "distributed"])
def test_several_devices_agree_with_one(mode):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    processes = (
        [launch_process(mode, address, rank) for rank in "01"]
        if mode == "distributed"
        else [launch_process(mode)]
    )
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    sigma = fit_model(*make_case()[:2]).posterior.sigma
    for output in outputs:
        mean, sd, found = json.loads(output.splitlines()[-1])
        assert abs(mean - sigma.mean()) < 0.15 * sd and abs(sd / sigma.std() - 1) < 0.12
        assert found == (None if mode == "parallel" else 40)
