"""Settings for nbval, which compares the text of the cells tagged nbval-check-output."""


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html", "application/javascript", "stderr")
