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
      # Uncomment where the NVIDIA runtime is not the default, or the agent will see no GPU.
      # runtimeClassName: nvidia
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
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
      volumes:
        - name: state
          emptyDir: {sizeLimit: 256Mi}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
