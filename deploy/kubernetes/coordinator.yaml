apiVersion: v1
kind: Service
metadata:
  name: coordinator
  labels: {app.kubernetes.io/name: hangwatch-coordinator}
spec:
  selector: {app.kubernetes.io/name: hangwatch-coordinator}
  # A service mesh takes a port's name for its protocol, and would read `grpc` as plaintext.
  ports:
    - {name: tls, port: 7471, targetPort: agents}
    - {name: https, port: 7472, targetPort: https}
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
          ports:
            - {name: agents, containerPort: 7471}
            - {name: https, containerPort: 7472}
          # The kubelet's gRPC probe speaks no TLS. Its HTTPS probe accepts any certificate.
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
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
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
