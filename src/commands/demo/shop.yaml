# Edit and save: the demo follows within a moment. Try `ready: false` on an endpoint, or a Service of your own.
# Keep to addresses in 127.0.0.0/8 and ports above 1023, which need no privilege.
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  clusterIP: $CLUSTER_IP
  ports: [{name: http, port: $SERVICE_PORT, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: web-pods, namespace: shop}
spec:
  clusterIP: None
  ports: [{name: http, port: $SERVICE_PORT, targetPort: http}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  namespace: shop
  labels: {kubernetes.io/service-name: web}
addressType: IPv4
ports: [{name: http, port: $POD_PORT}]
endpoints:
$ENDPOINTS
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-pods-1
  namespace: shop
  labels: {kubernetes.io/service-name: web-pods}
addressType: IPv4
ports: [{name: http, port: $POD_PORT}]
endpoints:
$ENDPOINTS
