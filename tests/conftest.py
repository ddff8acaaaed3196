import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# A developer's own settings must not reach the programs under test.
for name in [name for name in os.environ if name.startswith("KVGAUGE_") and name != "KVGAUGE_TEST_DATA"]:
    del os.environ[name]

# Two tests run at once, and PyTorch's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
