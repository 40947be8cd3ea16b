# Three daemons, named worker:0 to worker:2. Kubernetes 1.28 or later. See docs/launchers.md.
#   kubectl create secret generic tensorex --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f server/deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: tensorex
spec:
  clusterIP: None
  # A pod that is stopping is not ready, and its peers must still reach it while it flushes.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: tensorex
  ports:
    - {name: control, port: 7001}
    - {name: data, port: 7002}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tensorex
spec:
  serviceName: tensorex
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorex
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorex
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # their variables would also begin with TENSOREX_
      terminationGracePeriodSeconds: 30  # longer than --linger
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tensorex
          image: tensorex:0.1.0  # built from server/Dockerfile, and pushed to your registry
          command: [tensorex]
          args:
            - serve
            - worker:$(POD_INDEX)
            - --listen=[$(POD_IP)]:7001  # the brackets suit either family
            - --advertise=$(POD_NAME).tensorex.$(POD_NAMESPACE).svc:7001
            - --data-port=7002
            - --memory=2GiB
            - --linger=20
            # One for each replica.
            - --peer=worker:0=tensorex-0.tensorex.$(POD_NAMESPACE).svc:7001
            - --peer=worker:1=tensorex-1.tensorex.$(POD_NAMESPACE).svc:7001
            - --peer=worker:2=tensorex-2.tensorex.$(POD_NAMESPACE).svc:7001
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: TENSOREX_TOKEN
              valueFrom:
                secretKeyRef: {name: tensorex, key: token}
          ports:
            - {name: control, containerPort: 7001}
            - {name: data, containerPort: 7002}
          # These need no token. With TLS, which they cannot speak, use `tcpSocket: {port: 7001}`.
          startupProbe:
            grpc: {port: 7001}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 7001}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # patient, since a restart loses what the daemon holds
            grpc: {port: 7001}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 6Gi}
            limits: {memory: 6Gi}  # --memory, and room for what is being received
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
