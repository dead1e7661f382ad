apiVersion: v2
name: baton
description: A disaggregated LLM serving mesh, with routers, prefill workers and decode workers that scale apart
type: application
version: 0.1.0
appVersion: 0.1.0
# For the `sleep` action that keeps a leaving router open.
kubeVersion: ">=1.30.0-0"
