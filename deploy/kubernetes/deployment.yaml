apiVersion: apps/v1
kind: Deployment
metadata:
  name: batchwire
spec:
  # The autoscaler owns `replicas`. A value here would reset it at each apply.
  selector:
    matchLabels:
      app.kubernetes.io/name: batchwire
      app.kubernetes.io/component: server
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  # A new replica prepares its data before it is ready.
  progressDeadlineSeconds: 3600
  # Time for loaders to find a new replica before an old one stops.
  minReadySeconds: 30
  template:
    metadata:
      labels:
        app.kubernetes.io/name: batchwire
        app.kubernetes.io/component: server
    spec:
      # A Service named batchwire with a cluster IP would set BATCHWIRE_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: batchwire
              app.kubernetes.io/component: server
      containers:
        - name: server
          image: batchwire
          imagePullPolicy: IfNotPresent
          args: [serve]
          env:
            - name: BATCHWIRE_PATHS
              value: train=/data
            - name: BATCHWIRE_TOKEN_FILE
              value: /etc/batchwire/token
            # Below the volume's sizeLimit, past which the pod is evicted.
            - name: BATCHWIRE_CACHE_LIMIT
              value: 40GiB
            - name: BATCHWIRE_LOG_FORMAT
              value: json
            # Faster than gRPC from other pods. With TLS it stays closed.
            - name: BATCHWIRE_SOCKET_PORT
              value: "50052"
          ports:
            - name: grpc
              containerPort: 50051
            - name: socket
              containerPort: 50052
            - name: http
              containerPort: 8000
          # With TLS, add `scheme: HTTPS` to all three. /health also answers while data is prepared.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
              ephemeral-storage: 50Gi
            limits:
              cpu: "4"
              # The server's buffers and workers get half of this.
              memory: 4Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
              readOnly: true
            - name: cache
              mountPath: /cache
            - name: token
              mountPath: /etc/batchwire
              readOnly: true
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: batchwire-data
            readOnly: true
        - name: cache
          emptyDir:
            sizeLimit: 50Gi
        - name: token
          secret:
            secretName: batchwire-token
            items:
              - key: token
                path: token
