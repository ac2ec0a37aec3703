apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: hangwatch-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hangwatch-agent}
    spec:
      hostPID: true
      # Without this, the agent sees no GPU under GPU Operator 25.10 and newer. Delete it where
      # `kubectl get runtimeclass nvidia` finds nothing, or no pod will be created.
      runtimeClassName: nvidia
      # A node without GPUs has no such runtime. GPU Operator sets this label on the others.
      nodeSelector: {nvidia.com/gpu.present: "true"}
      automountServiceAccountToken: false
      enableServiceLinks: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
        - {key: node.kubernetes.io/memory-pressure, operator: Exists}
      containers:
        - name: agent
          image: hangwatch
          command: [hangwatch-agent, --coordinator, "coordinator:7471"]
          env:
            - name: HANGWATCH_NODE
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: HANGWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: hangwatch-token, key: token}
            # Reads every GPU without taking one from the scheduler.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 0 # Kubernetes gives added capabilities to no other user.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_PTRACE, DAC_READ_SEARCH]
            seccompProfile: {type: RuntimeDefault}
            # The default profile forbids reading processes that run under another profile.
            appArmorProfile: {type: Unconfined}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
      volumes:
        - name: state
          emptyDir: {sizeLimit: 256Mi}
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
