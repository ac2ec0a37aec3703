# A job for Kubeflow Trainer 2 that brings its own watcher, and so needs neither the DaemonSet nor
# any privilege. Its image has hangwatch installed, and its namespace a copy of the secret
# hangwatch-token.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: torch-distributed # The ClusterTrainingRuntime that Kubeflow ships.
  trainer:
    image: registry.example.com/train:1.0
    numNodes: 4
    # The runtime gives torchrun its options, as PET_* variables, and one rank for each GPU.
    command: [hangwatch, run, --, torchrun, train.py]
    # Beside the DaemonSet, the job only has to carry the probe, and needs no `env`:
    # command: [sh, -c, 'eval "$(hangwatch env)" && exec torchrun train.py']
    env:
      - {name: HANGWATCH_COORDINATOR, value: "coordinator.hangwatch:7471"}
      - name: HANGWATCH_NODE
        valueFrom:
          fieldRef: {fieldPath: spec.nodeName}
      - name: HANGWATCH_TOKEN
        valueFrom:
          secretKeyRef: {name: hangwatch-token, key: token}
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
