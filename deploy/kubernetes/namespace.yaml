apiVersion: v1
kind: Namespace
metadata:
  name: hangwatch
  labels:
    # The lower levels refuse the agent's hostPID.
    pod-security.kubernetes.io/enforce: privileged
