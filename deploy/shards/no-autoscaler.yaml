# The number of pods is N, which decides the files of each. It cannot follow the load.
$patch: delete
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwire
