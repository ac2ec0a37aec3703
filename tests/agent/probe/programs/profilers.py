"""Profiles a function that sleeps, and prints what was counted and who got the time."""

import cProfile
import pstats
import sys

import job

profile = cProfile.Profile()
profile.runcall(job.be_read)
rows = {name: row for (_, _, name), row in pstats.Stats(profile).stats.items()}
print(sorted((name, row[1], row[3] >= 0.4) for name, row in rows.items() if "disable" not in name))

if sys.version_info >= (3, 12):
    started = []
    sys.monitoring.use_tool_id(1, "coverage")
    event = sys.monitoring.events.PY_START
    sys.monitoring.register_callback(1, event, lambda code, _: started.append(code.co_name))
    sys.monitoring.set_events(1, event)
    job.be_read()
    sys.monitoring.set_events(1, 0)
    print(started)
