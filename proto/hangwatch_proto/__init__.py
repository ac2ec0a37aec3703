"""What agents, the coordinator and the command line share: the protocol and how to connect."""

import os

# gRPC reads these when it is imported. Its fork handlers would run at each py-spy launch, and
# its own log lines would land in the job's output.
GRPC_DEFAULTS = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}
USER_ENVIRONMENT = dict(os.environ)
"""The environment as the user set it, for the programs that we launch on their behalf."""

for _name, _value in GRPC_DEFAULTS.items():
    os.environ.setdefault(_name, _value)
