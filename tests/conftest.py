from hypothesis import HealthCheck, settings

# The entry point has this same name, so an installed tshard does not register the plugin twice.
pytest_plugins = ["tshard.tools.pytest_plugin"]

# Ranks load this file too. They must all draw the same examples, however slow one of them is.
settings.register_profile(
    "tshard", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("tshard")
