"""The environment in which no SDK calls home or finds the developer's own account."""

import os

NOWHERE = "http://127.0.0.1:9"
"""Nothing listens on this port, so an SDK that no test has given a server is refused at once."""
SETTINGS = {
    "COMET_AUTO_LOG_ENV_DETAILS": "false",
    "COMET_CONFIG": os.devnull,
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "COMET_INTERNAL_REPORTING": "false",
    "COMET_URL_OVERRIDE": f"{NOWHERE}/clientlib/",
    "DO_NOT_TRACK": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NETRC": os.devnull,
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMP_NUM_THREADS": "1",
    "TRACKIO_LOGBOOK_AUTONOTE": "0",
    "TRACKIO_RECORD_PROVENANCE": "0",
    "WANDB_BASE_URL": NOWHERE,
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": NOWHERE,
}


def isolate(environ):
    """Removes the developer's own settings and proxies from `environ`, and adds ours."""
    for name in list(environ):
        ours = name.startswith(("RANKTRACK_", "COMET_", "WANDB_", "MLFLOW_", "SLURM_", "TRACKIO_"))
        if ours or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            del environ[name]
    environ.update(SETTINGS)
