import os

import pytest

from tensorex.transports.rdma.device import settings


@pytest.fixture(autouse=True)
def no_cluster_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("RDMA_", "NCCL_", "LOCAL_RANK", "SLURM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "user.conf"))
    monkeypatch.setattr(settings, "NCCL_SYSTEM_FILE", str(tmp_path / "system.conf"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 16})  # a core of each socket
