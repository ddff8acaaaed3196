"""Settings that all tests share."""

import gc
import os

from hypothesis import HealthCheck, settings

from tests.support.tools import KVGAUGE_ENVIRONMENT

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A developer's own settings must not reach the programs under test.
for name in [name for name in os.environ if name.startswith("KVGAUGE_") and name != "KVGAUGE_TEST_DATA"]:
    del os.environ[name]

# Two tests run at once, and PyTorch's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# The tests start hundreds of processes, which would otherwise each compile kvgauge again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# No test's sidecar or doctor trusts the system's certificates, and reading them takes a fifth of their start-up.
KVGAUGE_ENVIRONMENT["SSL_CERT_FILE"] = os.devnull
# Helm, kubectl, the API server and Prometheus live too briefly to need much garbage collection.
os.environ.setdefault("GOGC", "800")

# With PyTorch loaded, a full garbage collection walks a million objects that never go away.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()
