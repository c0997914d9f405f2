apiVersion: serving.example.com/v1
kind: InferenceService
metadata:
  name: demo
spec:
  image: nginx
  replicas: 2
