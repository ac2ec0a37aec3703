# A KubeRay job for a cluster that runs the DaemonSet, which finds its ranks with no change to it.
# The two parts that are marked add the probe, and with it exceptions and Flight Recorder.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  entrypoint: python /app/train.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.com/train:1.0
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          metadata:
            annotations:
              # For the probe: KubeRay leaves the command alone, and puts its own in a variable.
              ray.io/overwrite-container-cmd: "true"
          spec:
            containers:
              - name: ray-worker
                image: registry.example.com/train:1.0 # With hangwatch installed.
                # For the probe: every worker inherits the variables of `ray start`.
                # A login shell would reset the image's PATH, and find neither hangwatch nor ray.
                command: [/bin/bash, -c, --]
                args: ['eval "$(hangwatch env)"; ulimit -n 65536; eval "$KUBERAY_GEN_RAY_START_CMD"']
                resources:
                  limits: {nvidia.com/gpu: 8}
