# One-shot runs hold no state, so any pod can take any request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: runs
spec:
  selector:
    matchLabels: {app: nsbox-runs}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: nsbox-runs}
    spec:
      containers:
        - name: nsbox
          env:
            - {name: SERVICE, value: runs}
---
apiVersion: v1
kind: Service
metadata:
  name: runs
spec:
  selector: {app: nsbox-runs}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: runs
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: runs}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: runs
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: nsbox-runs}
