apiVersion: v1
kind: Service
metadata:
  name: batchwire
spec:
  # Headless: the name resolves to every ready replica, and a loader reads from all of them.
  clusterIP: None
  selector:
    app.kubernetes.io/name: batchwire
    app.kubernetes.io/component: server
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
    - name: socket
      port: 50052
      targetPort: socket
    - name: http
      port: 8000
      targetPort: http
