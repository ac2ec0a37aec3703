apiVersion: v1
kind: Service
metadata:
  name: coordinator
  labels: {app.kubernetes.io/name: hangwatch-coordinator}
spec:
  selector: {app.kubernetes.io/name: hangwatch-coordinator}
  ports:
    - {name: grpc, port: 7471, targetPort: grpc}
    - {name: http, port: 7472, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  replicas: 1 # All agents of a job must reach the same coordinator.
  serviceName: coordinator
  selector:
    matchLabels: {app.kubernetes.io/name: hangwatch-coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hangwatch-coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: hangwatch
          command: [hangwatch-coordinator, --listen, "0.0.0.0:7471", --http, "0.0.0.0:7472"]
          env:
            - name: HANGWATCH_TOKEN
              valueFrom:
                secretKeyRef: {name: hangwatch-token, key: token}
            - name: HANGWATCH_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: hangwatch-token, key: read-token}
          ports:
            - {name: grpc, containerPort: 7471}
            - {name: http, containerPort: 7472}
          readinessProbe:
            grpc: {port: 7471}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
