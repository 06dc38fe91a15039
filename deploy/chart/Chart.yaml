apiVersion: v2
name: portolan
description: One daemon per node that replaces kube-proxy and CoreDNS
version: 0.2.0
appVersion: 0.2.0
