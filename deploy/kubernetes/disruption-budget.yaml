apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: batchwire
      app.kubernetes.io/component: server
