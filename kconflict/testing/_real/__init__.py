"""kube-apiserver and etcd, as a test server."""
