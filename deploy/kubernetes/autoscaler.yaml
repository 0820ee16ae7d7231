apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwire
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: batchwire
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 70
  behavior:
    # A removed replica loses its cache, so a pause for evaluation should not remove one.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - type: Pods
          value: 1
          periodSeconds: 120
